# The UCI Heart Disease files of four hospitals (processed.*.data), as they are. See docs/tables.md.
defaults:
  - csv
  - _self_

path: ???
names: [age, sex, cp, trestbps, chol, fbs, restecg, thalach, exang, oldpeak, slope, ca, thal, num]
