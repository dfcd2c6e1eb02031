"""One reader for each family of formats. A reader imports its library only when it meets such a table."""
