"""Wire protocols: messages in, core calls, messages out."""
