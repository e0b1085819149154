import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

/** HDFS and YARN on loopback. Writes their settings to conf/core-site.xml once both are up. */
public class MiniHadoop {
  public static void main(String[] arguments) {
    try {
      start();
    } catch (Throwable error) {
      error.printStackTrace();
      Runtime.getRuntime().halt(1);
    }
  }

  static void start() throws Exception {
    Configuration conf = new YarnConfiguration();
    conf.set("hadoop.tmp.dir", Path.of("tmp").toAbsolutePath().toString());
    conf.set("dfs.replication", "1");
    conf.set("yarn.nodemanager.disk-health-checker.enable", "false");
    conf.set("yarn.scheduler.capacity.root.queues", "default");
    conf.set("yarn.scheduler.capacity.root.default.capacity", "100");
    conf.set("yarn.scheduler.capacity.maximum-am-resource-percent", "1");
    conf.set("yarn.minicluster.yarn.nodemanager.resource.memory-mb", "8192");
    conf.set("yarn.resourcemanager.bind-host", "127.0.0.1");
    conf.set("yarn.nodemanager.bind-host", "127.0.0.1");
    MiniDFSCluster hdfs = new MiniDFSCluster.Builder(conf, Path.of("dfs").toFile()).build();
    hdfs.waitActive();

    MiniYARNCluster yarn = new MiniYARNCluster("yarn", 1, 1, 1);
    yarn.init(conf);
    yarn.start();
    yarn.waitForNodeManagersToConnect(60_000);

    Configuration site = new Configuration(false);
    site.set("fs.defaultFS", hdfs.getURI().toString());
    site.set("dfs.replication", "1");
    for (String server : new String[] {"address", "scheduler.address", "webapp.address"}) {
      String key = "yarn.resourcemanager." + server;
      site.set(key, yarn.getConfig().get(key));
    }
    Path draft = Files.createDirectories(Path.of("conf")).resolve("draft");
    for (String name : new String[] {"yarn-site.xml", "core-site.xml"}) {
      try (OutputStream stream = Files.newOutputStream(draft)) {
        site.writeXml(stream);
      }
      Files.move(draft, draft.resolveSibling(name));
    }
    Thread.currentThread().join();
  }
}
