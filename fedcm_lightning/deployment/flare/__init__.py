"""NVIDIA FLARE as a carrier of bytes over mutual TLS.

    launcher <-socket-> Relay (a FLARE job) <-mutual TLS-> Doorway (the same job, at the site) <-socket-> site

Each site has a job to itself, so one site's restart doesn't disturb the others. Nothing here imports torch.
"""
