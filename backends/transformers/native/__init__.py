"""The compiled step: a model that runs in C on a CPU, without torch."""
