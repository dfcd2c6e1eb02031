# A graph for dataset=heart, in which `num` is the disease. It shows the method: no cardiologist has vouched for it.
edges: |
  baseline = age, sex
  findings = cp, restecg, thalach, exang, oldpeak, slope, ca, thal
  baseline -> fbs -> chol -> trestbps -> num -> findings
  baseline -> chol -> num
  baseline -> trestbps
  baseline -> num
  baseline -> findings
  fbs -> trestbps
  fbs -> num
path: null
