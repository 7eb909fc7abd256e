"""The pre-tokenized `TrtllmService`, which makes this process a worker for the smg router."""
