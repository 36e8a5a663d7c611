apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://10.244.0.1:6443", certificate-authority: /run/node/ca.crt}}]
users: [{name: admin, user: {client-certificate: /run/node/admin.crt, client-key: /run/node/admin.key}}]
