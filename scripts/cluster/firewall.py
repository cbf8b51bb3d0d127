#!/usr/bin/python3 -IS
"""A CNI plugin that stands in for a policy engine, in namespaces labelled `sandgate.test-firewall`.

It reads the real NetworkPolicies once, as a pod starts, and knows one case: a direction in which
policies select the pod and allow nothing is dropped. Other namespaces enforce nothing.
"""

import http.client
import json
import os
import ssl
import subprocess
import sys


def selects(selector, labels):
    tests = {
        "In": lambda key, values: labels.get(key) in values,
        "NotIn": lambda key, values: labels.get(key) not in values,
        "Exists": lambda key, _: key in labels,
        "DoesNotExist": lambda key, _: key not in labels,
    }
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        tests[test["operator"]](test["key"], test.get("values"))
        for test in selector.get("matchExpressions", ())
    )


def closed_directions(config, namespace, pod):
    trust = ssl.create_default_context(cafile=f"{config['state']}/ca.crt")
    trust.load_cert_chain(f"{config['state']}/node.crt", f"{config['state']}/node.key")
    api = http.client.HTTPSConnection(config["address"], 6443, context=trust, timeout=60)

    def get(path):
        api.request("GET", path)
        return json.load(api.getresponse())

    if "sandgate.test-firewall" not in get(f"/api/v1/namespaces/{namespace}")["metadata"]["labels"]:
        return
    labels = get(f"/api/v1/namespaces/{namespace}/pods/{pod}")["metadata"].get("labels", {})
    listed = get(f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")["items"]
    policies = [one["spec"] for one in listed if selects(one["spec"]["podSelector"], labels)]
    for direction in ("Ingress", "Egress"):
        rules = [one.get(direction.lower()) for one in policies if direction in one["policyTypes"]]
        if rules and not any(rules):
            yield direction


def main():
    config = json.load(sys.stdin)
    if os.environ["CNI_COMMAND"] != "ADD":
        return
    pod = dict(pair.split("=", 1) for pair in os.environ["CNI_ARGS"].split(";"))
    chains = ""
    for direction in closed_directions(config, pod["K8S_POD_NAMESPACE"], pod["K8S_POD_NAME"]):
        hook, device = ("input", "iif") if direction == "Ingress" else ("output", "oif")
        chains += f"chain {hook} {{ type filter hook {hook} priority 0; policy drop; "
        chains += f"{device} lo accept; ct state established,related accept; }}\n"
    if chains:
        command = ["nsenter", f"--net={os.environ['CNI_NETNS']}", "nft", "-f", "-"]
        subprocess.run(command, input=f"table ip sandgate {{\n{chains}}}\n", text=True, check=True)
    json.dump(config["prevResult"], sys.stdout)


if __name__ == "__main__":
    main()
