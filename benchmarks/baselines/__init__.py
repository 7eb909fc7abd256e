"""What Enginebay is measured against. Each runs as a process of its own."""
