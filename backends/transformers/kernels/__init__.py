"""Code for one kind of device. Each kernel is tested against a torch reference."""
