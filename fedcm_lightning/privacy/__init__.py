"""The mechanisms behind the gate: encryption, and differential privacy.

Two tables are neighbours if one is the other with a row added. The columns that a site has, and their declared types,
are public. A study's releases are all Gaussian: a summary, any moments for discovery, one set of tables of counts, the
gradients of the shared mechanisms that no table can stand for, and the scores behind one answer. All else that is sent
is computed from these.
"""
