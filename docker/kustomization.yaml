# Trains run.toml on two shards and four actors:
#   kubectl apply --kustomize docker
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: replayline
resources:
  - kubernetes/namespace.yaml
  - kubernetes/replay.yaml
  - kubernetes/learner.yaml
  - kubernetes/actors.yaml
  - kubernetes/network-policy.yaml
images:
  - name: replayline
    newName: replayline  # Where you pushed the image.
    newTag: 0.1.0
configMapGenerator:
  - name: run
    files: [run.toml]
  - name: roles
    literals:
      # One address for each replica in replay.yaml.
      - REPLAYLINE_ADDRESS=replay-0.replay:8400,replay-1.replay:8400
      # Replay and metrics listen beyond loopback, with no authentication: see network-policy.yaml.
      - REPLAYLINE_PUBLIC=true
      - REPLAYLINE_METRICS_PORT=9400
