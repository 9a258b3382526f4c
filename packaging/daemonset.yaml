# A worker on each node that has the label warmfork=worker: see docs/fleet.md.
#
# It needs an image with `warmfork` on its PATH, and in its namespace:
#   the Secret warmfork-cluster, with ca.crt, tls.crt and tls.key;
#   the Secret warmfork-access, with access.toml;
#   the Secret warmfork-store, with the object store's AWS_* variables.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: warmfork
spec:
  selector:
    matchLabels: {app: warmfork}
  # A pod's sandboxes end with it, so the operator chooses when each is replaced.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: warmfork}
    spec:
      nodeSelector: {warmfork: worker}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300
      containers:
        - name: warmfork
          image: warmfork:0.1.0
          command: [warmfork, serve]
          # For KVM, FUSE, and each jail's namespaces and cgroup.
          securityContext: {privileged: true}
          envFrom:
            - secretRef: {name: warmfork-store}
          env:
            - name: WARMFORK_WORKER_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: WARMFORK_CLUSTER, value: "etcd://etcd:2379"}
            - {name: WARMFORK_OBJECT_STORE, value: "s3://warmfork"}
            - {name: WARMFORK_CLUSTER_CA, value: /etc/warmfork/cluster/ca.crt}
            - {name: WARMFORK_CLUSTER_CERT, value: /etc/warmfork/cluster/tls.crt}
            - {name: WARMFORK_CLUSTER_KEY, value: /etc/warmfork/cluster/tls.key}
            - {name: WARMFORK_ACCESS_FILE, value: /etc/warmfork/access/access.toml}
            - {name: WARMFORK_BIND, value: "0.0.0.0:8889"}
            - {name: WARMFORK_MIN_ISOLATION, value: microvm}
            - {name: WARMFORK_DATA_DIR, value: /var/lib/warmfork/data}
            - {name: WARMFORK_CACHE_DIR, value: /var/lib/warmfork/cache}
          ports:
            - {name: api, containerPort: 8889}
            - {name: peers, containerPort: 8890}
          readinessProbe:
            httpGet: {path: /healthz, port: api}
          volumeMounts:
            - {name: data, mountPath: /var/lib/warmfork}
            - {name: cluster, mountPath: /etc/warmfork/cluster, readOnly: true}
            - {name: access, mountPath: /etc/warmfork/access, readOnly: true}
      volumes:
        - name: data
          hostPath: {path: /var/lib/warmfork, type: DirectoryOrCreate}
        - name: cluster
          secret: {secretName: warmfork-cluster}
        - name: access
          secret: {secretName: warmfork-access}
---
apiVersion: v1
kind: Service
metadata:
  name: warmfork-api
spec:
  selector: {app: warmfork}
  ports:
    - {name: api, port: 8889, targetPort: api}
