# Serve one site, within the policy.yaml of its kit. See docs/deployment.md.
defaults:
  - _self_
  - trainer: cpu
  - logger: csv
  - quiet_hydra

kit: .        # this site's kit
state: null   # its budget, approvals and memory, outside the kit; by default ~/.local/state/fedcm/SITE
callbacks: null  # Lightning callbacks for the stages that run at this site
report: true  # write report.html into each run folder
