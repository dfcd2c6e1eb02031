"""NVIDIA FLARE as a carrier of bytes over mutual TLS.

    launcher <-socket-> Relay (a FLARE job) <-mutual TLS-> SiteRelay (the same job, at the site) <-socket-> site

Each site has a job to itself, so one site's restart doesn't disturb the others. Nothing here imports torch.
A site trusts neither the coordinator's messages (`allow_list`) nor the settings in its kit (`configure_client`).
"""
