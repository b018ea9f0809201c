# For kube-apiserver's --egress-selector-config-file. Its pod must also mount the host's /run/holdfast.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport:
        uds: {udsName: /run/holdfast/gateway.sock}
