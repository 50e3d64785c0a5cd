"""Runs rendered pods under Podman, doing the part of a kubelet's work that they rely on."""

import base64
import json
import os
import subprocess

NAME = f"mesh-chart-{os.getpid()}"


def podman(*arguments, check=True, **options):
    command = ["podman", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class Engine:
    def __init__(self, objects, folder):
        self.objects, self.folder = objects, folder
        self._pods = {
            (kind, name): Pod(self, name, each["spec"])
            for (kind, name), each in objects.items()
            if kind in ("Deployment", "StatefulSet")
        }

    def connect(self):
        """Joins every pod to the network, before any runs.

        Podman's bridge may take a new MAC address when a pod joins it. Pods that know the old one
        then get no answer from its DNS server for up to half a minute.
        """
        podman("network", "create", "--internal", NAME)
        for pod in self._pods.values():
            pod.connect()

    def start(self, kind, name):
        pod = self._pods[kind, name]
        pod.start()
        return pod

    def close(self):
        for pod in self._pods.values():
            for container in pod.containers:
                logs = podman("logs", "--tail=15", pod.id(container), check=False)
                print(f"{pod.id(container)}:\n{logs.stdout}{logs.stderr}")
            podman("rm", "--force", "--time=0", "--depend", pod.id("sandbox"), check=False)
        podman("network", "rm", NAME)


class Pod:
    def __init__(self, engine, name, workload):
        self._engine, self._name = engine, name
        self._labels = workload["template"]["metadata"]["labels"]
        self._spec = workload["template"]["spec"]
        claims = [{"name": c["metadata"]["name"]} for c in workload.get("volumeClaimTemplates", ())]
        self._volumes = {v["name"]: self._volume(v) for v in self._spec["volumes"] + claims}
        self.containers = {each["name"]: each for each in self._spec["containers"]}

    def id(self, container):
        return f"{NAME}-{self._name}-{container}"

    def _volume(self, volume):
        """As a kubelet makes it: root's, and open to the pod's user."""
        path = self._engine.folder / f"{self._name}-{volume['name']}"
        path.mkdir()
        path.chmod(0o777)
        if "secret" in volume:
            data = self._engine.objects["Secret", volume["secret"]["secretName"]]["data"]
            for item in volume["secret"]["items"]:
                (path / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
        if "configMap" in volume:
            data = self._engine.objects["ConfigMap", volume["configMap"]["name"]]["data"]
            for name, text in data.items():
                (path / name).write_text(text)
        return path

    def connect(self):
        services = [
            f"--network-alias={name}"
            for (kind, name), each in self._engine.objects.items()
            if kind == "Service" and each["spec"]["selector"].items() <= self._labels.items()
        ]
        sandbox = self.id("sandbox")
        podman(
            "run", "--detach", f"--name={sandbox}", f"--hostname={self._name}", f"--network={NAME}",
            *services, self._spec["containers"][0]["image"], "sleep", "infinity",
        )  # fmt: skip

    def start(self):
        """The containers share a network and a host name, but no processes."""
        sandbox, user = self.id("sandbox"), self._spec["securityContext"]
        found = podman(
            "inspect", "-f", "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", sandbox
        )
        fields = {"status.podIP": found.stdout.strip()}

        def value(variable):
            source = variable.get("valueFrom")
            return fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]

        for name, container in self.containers.items():
            security = container["securityContext"]
            flags = [f"--env={each['name']}={value(each)}" for each in container["env"]]
            flags += [f"--cap-drop={each}" for each in security["capabilities"]["drop"]]
            for mount in container["volumeMounts"]:
                mode = "ro" if mount.get("readOnly") else "rw"
                flags += [f"--volume={self._volumes[mount['name']]}:{mount['mountPath']}:{mode}"]
            podman(
                "run", "--detach", f"--name={self.id(name)}", *flags,
                f"--network=container:{sandbox}", f"--uts=container:{sandbox}",
                f"--user={user['runAsUser']}:{user['runAsGroup']}",
                f"--read-only={security['readOnlyRootFilesystem']}", "--read-only-tmpfs=false",
                "--security-opt=no-new-privileges", container["image"], *container["command"],
            )  # fmt: skip

    def run(self, container, *command, **options):
        return podman("exec", self.id(container), *command, **options)

    def passes(self, container, probe):
        how = self.containers[container][probe]
        if "exec" in how:
            return not self.run(container, *how["exec"]["command"], check=False).returncode
        url = "http://127.0.0.1:{port}{path}".format(**how["httpGet"])
        fetch = f"import urllib.request as r; r.urlopen({url!r})"
        return not self.run(container, "python", "-c", fetch, check=False).returncode

    def signal(self, name, *containers):
        podman("kill", f"--signal={name}", *map(self.id, containers))

    def exit_codes(self):
        """None for a container that runs."""
        listed = json.loads(podman("inspect", *map(self.id, self.containers)).stdout)
        return [None if each["State"]["Running"] else each["State"]["ExitCode"] for each in listed]
