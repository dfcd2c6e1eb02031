"""Variables that are images.

An encoder sorts pictures into a few kinds, by what they show about the variables around them. The kind stands for the
picture in the proxies and the causal model, as any discrete column does, and a generator paints a picture of a kind.
"""
