size: 32
