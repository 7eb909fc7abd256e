"""One step through the model, and the thread that runs the steps."""
