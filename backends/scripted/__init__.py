"""An engine that plays given text, for faults, parser edge cases and overhead benchmarks."""
