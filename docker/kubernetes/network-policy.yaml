# Reverb has no authentication, so these policies are all that guards the shards.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: roles
spec:
  podSelector:
    matchLabels: {app: replayline}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 9400}
  egress:
    - to:
        - podSelector:
            matchLabels: {app: replayline, role: replay}
      ports:
        - {port: 8400}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: replay
spec:
  podSelector:
    matchLabels: {app: replayline, role: replay}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: replayline}
      ports:
        - {port: 8400}
