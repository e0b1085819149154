# Plain spark-submit, with no operator. This pod is the driver, so the Job fails if the run does.
# Set the image and the paths, and apply access.yaml first.
apiVersion: batch/v1
kind: Job
metadata:
  name: kithgraph-similarity
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: kithgraph
      restartPolicy: Never
      containers:
        - name: driver
          image: kithgraph:0.2.0
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          args:
            - /opt/spark/bin/spark-submit
            - --master=k8s://https://kubernetes.default.svc
            - --properties-file=/opt/kithgraph/conf/small-cluster.conf
            - --conf=spark.driver.host=$(POD_IP)
            - --conf=spark.kubernetes.driver.pod.name=$(POD_NAME)
            - --conf=spark.kubernetes.namespace=$(NAMESPACE)
            - --conf=spark.kubernetes.container.image=kithgraph:0.2.0
            - /opt/kithgraph/jobs/similarity_job.py
            - --graph=s3a://community/follows
            - --top-k=20
            - --out=s3a://community/similarity
