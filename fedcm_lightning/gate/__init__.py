"""What may leave a site: the statistics that declare it, and the gate that decides."""
