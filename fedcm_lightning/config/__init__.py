"""Settings, and what is fixed for a process: its seeds, its threads, its log and the classes that it may import."""
