"""This folder is put on the path of new processes, so that their first import of Lightning sets up the alias."""
