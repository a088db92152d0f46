# Runs examples/grpo.py against the release "rollserve" in this namespace. Give it the script first:
#   kubectl create configmap grpo --from-file examples/grpo.py
apiVersion: batch/v1
kind: Job
metadata:
  name: grpo
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: trainer
          image: rollserve:0.3.0-ray2.53.0-cu126
          command: [python, /example/grpo.py]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          env:
            - {name: ROLLSERVE_URL, value: "http://rollserve-serve-svc:8000"}
            - name: ROLLSERVE_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: rollserve-keys, key: admin-key}}
          volumeMounts: [{name: example, mountPath: /example}]
      volumes: [{name: example, configMap: {name: grpo}}]
