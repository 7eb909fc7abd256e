"""What installs and packages Enginebay. None of it is part of the wheel."""
