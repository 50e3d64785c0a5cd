"""Kubernetes' real control plane on loopback. It has no kubelet, so pods exist but never run."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

from tests.deploy.servers import free_port, running
from tests.support import require, until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex(16)
        self.admin = self.kubeconfig("admin", self.token)
        self.environment = os.environ | {"KUBECONFIG": str(self.admin), "HOME": str(folder)}

    def kubeconfig(self, name, token):
        server = {"server": f"https://127.0.0.1:{self.port}"}
        server["certificate-authority"] = str(self.folder / "apiserver.crt")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def try_kubectl(self, *arguments):
        command = ["kubectl", *map(str, arguments)]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def kubectl(self, *arguments):
        done = self.try_kubectl(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))


@contextlib.contextmanager
def started(folder):
    require(
        all(map(shutil.which, (*PROGRAMS, "openssl"))),
        "needs openssl, and conda-forge's etcd, kubernetes-server and kubernetes-client",
    )
    plane, key = ControlPlane(folder), folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{plane.token},admin,admin,system:masters\n")
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    with contextlib.ExitStack() as undo:

        def serve(*command):
            undo.enter_context(running(command, folder / f"{command[0]}.log"))

        serve(
            "etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )  # fmt: skip
        serve(
            "kube-apiserver", f"--etcd-servers={etcd}", f"--cert-dir={folder}",
            "--bind-address=127.0.0.1", f"--secure-port={plane.port}",
            "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24", "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/tokens.csv", "--service-account-issuer=test",
            f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        )  # fmt: skip
        until(lambda: not plane.try_kubectl("get", "--raw=/readyz").returncode, "it is ready", 150)
        alone = (f"--kubeconfig={plane.admin}", "--leader-elect=false", "--secure-port=0")
        controllers = (
            "deployment,replicaset,statefulset,serviceaccount,resourcequota,garbagecollector"
        )
        serve("kube-controller-manager", *alone, f"--controllers={controllers}")
        serve("kube-scheduler", *alone)
        yield plane
