"""Training the proxies: what a site does with its own rows, and how the sites' updates are averaged."""
