"""Whether intervals and warnings mean what they say, on many kinds of study with a known answer."""
