# A release that uses most of the chart.
image: localhost/mesh-chart-test
imagePullPolicy: Never
node:
  drainSeconds: 100
  env:
    - {name: GREETING, value: "it's: {text}"}
  tolerations:
    - {key: spot, operator: Exists}
groups:
  - name: fixed
    replicas: 1
    resources:
      limits: {cpu: 1500m, memory: 1Gi}
    objectStoreMemory: 200Mi
    customResources: {disk: 2}
    labels: {zone: a}
  - name: cpu
    maxReplicas: 3
    resources:
      limits: {cpu: 1, memory: 1000000000}
    customResources: {burst: 1}
  - name: gpu
    maxReplicas: 2
    resources:
      limits: {nvidia.com/gpu: 4}
    serviceAccountName: default
    volumes:
      - {name: models, emptyDir: {}}
    volumeMounts:
      - {name: models, mountPath: /models}
    env:
      - {name: MODELS, value: /models}
