apiVersion: v2
name: weir
description: Rate limiting for Envoy and Istio, from kubectl apply
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [envoy, istio, rate-limiting]
annotations: {artifacthub.io/license: Apache-2.0}
