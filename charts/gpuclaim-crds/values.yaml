global:
  persistentPodState:
    # Also install OpenKruise's PersistentPodState kind, for sticky placement.
    enabled: false

tenantRoles:
  # Add claims to Kubernetes' and Cozystack's view and edit roles, and let every user read classes.
  enabled: true
