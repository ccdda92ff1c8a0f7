apiVersion: v1
kind: Namespace
metadata:
  name: replayline
  labels:
    pod-security.kubernetes.io/enforce: restricted
