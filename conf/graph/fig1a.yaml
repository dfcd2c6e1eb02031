# FeDCM, figure 1a: an X-ray image I and a diagnosis Y.
edges: |
  I -> Y
path: null
