"""SGLang, through its Engine."""
