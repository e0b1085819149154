# From the repository root: docker build --file deploy/Dockerfile --tag kithgraph .
ARG SPARK_VERSION=4.1.4
FROM spark:${SPARK_VERSION}-scala2.13-java17-python3-ubuntu

# Driver and executors share this image, and so its Python. The job's user owns the environment,
# so that it can cache any kernel that the build did not compile.
USER root
# The jars for s3a://. With --packages, Kubeflow's operator would fetch them into its own small pod.
# Use the versions in the hadoop-aws POM for this Spark's Hadoop.
ARG MAVEN=https://repo1.maven.org/maven2
ARG HADOOP_VERSION=3.4.2
ARG AWS_SDK_VERSION=2.29.52
ARG ACCELERATOR_VERSION=1.2.1
ADD --chmod=644 \
    ${MAVEN}/org/apache/hadoop/hadoop-aws/${HADOOP_VERSION}/hadoop-aws-${HADOOP_VERSION}.jar \
    ${MAVEN}/software/amazon/awssdk/bundle/${AWS_SDK_VERSION}/bundle-${AWS_SDK_VERSION}.jar \
    ${MAVEN}/software/amazon/s3/analyticsaccelerator/analyticsaccelerator-s3/${ACCELERATOR_VERSION}/analyticsaccelerator-s3-${ACCELERATOR_VERSION}.jar \
    /opt/spark/jars/
COPY . /opt/kithgraph/
RUN sh /opt/kithgraph/deploy/build-environment.sh /opt/kithgraph/environment \
    && mkdir -p /home/spark \
    && chown -R spark:spark /opt/kithgraph/environment /home/spark \
    && rm -rf /root/.cache

# The image's user has no home directory, which fit needs to cache its sentence encoder.
ENV HOME=/home/spark HF_HOME=/home/spark/huggingface PYSPARK_PYTHON=/opt/kithgraph/environment/python
USER 185
