"""The commands. They import torch only once the command line has been read."""
