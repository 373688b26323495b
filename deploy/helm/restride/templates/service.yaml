apiVersion: v1
kind: Service
metadata:
  {{- include "restride.metadata" . | nindent 2 }}
spec:
  # Headless: the name gives every ready pod. A cluster IP would tie all of a client's calls to one pod.
  clusterIP: None
  selector:
    {{- include "restride.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
    - { name: metrics, port: 9464, targetPort: metrics }
