{{- if eq .Values.tls.mode "certManager" }}
{{- if not .Values.tls.issuerRef }}
# A long-lived CA between the two issuers keeps caBundle the same when the certificate is renewed.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: gpuclaim-webhook-root
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuclaim.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: gpuclaim-webhook-ca
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuclaim.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: gpuclaim-webhook-ca
  secretName: gpuclaim-webhook-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: gpuclaim-webhook-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
spec:
  ca: {secretName: gpuclaim-webhook-ca}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "gpuclaim.metadata" . | nindent 2 }}
spec:
  secretName: {{ include "gpuclaim-webhook.secret" . }}
  dnsNames: [gpuclaim-webhook.{{ .Release.Namespace }}.svc]
  privateKey: {algorithm: ECDSA}
  issuerRef: {{- .Values.tls.issuerRef | default (dict "kind" "Issuer" "name" "gpuclaim-webhook") | toYaml | nindent 4 }}
{{- end }}
