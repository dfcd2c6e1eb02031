"""Settings, and what they fix for a process: its seeds, its threads and the classes that it may import."""
