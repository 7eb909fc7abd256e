"""The one task that every client is given."""

import pydantic

QUESTION = "What is the weather in Paris?"
REPORT = "It is 17 degrees in Paris."
EXTRACT = f"Extract the city and the temperature: {REPORT}"


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


EXPECTED = Weather(city="Paris", degrees=17)


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return REPORT if "Paris" in city else "There is no such city."
