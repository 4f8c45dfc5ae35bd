# Generated from kvseal_operator.api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: secureinferencedeployments.kvseal.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: kvseal.io
  scope: Namespaced
  names:
    kind: SecureInferenceDeployment
    plural: secureinferencedeployments
    singular: secureinferencedeployment
    categories:
    - kvseal
    shortNames:
    - sid
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Pods
      type: integer
      jsonPath: .status.readyReplicas
    - name: Model
      type: string
      jsonPath: .status.revision.model
    - name: Revision
      type: string
      jsonPath: .status.revision.id
    - name: Cache
      type: boolean
      jsonPath: .status.cache.enabled
    - name: Key
      type: string
      jsonPath: .status.keyId
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: An LLM server whose KV cache is safe to share between tenants.
        properties:
          apiVersion:
            type: string
          metadata:
            type: object
          kind:
            type: string
          spec:
            properties:
              replicas:
                default: 1
                description: How many replicas serve. An autoscaler drives it through `/scale`.
                maximum: 2147483647
                minimum: 0
                type: integer
              model:
                properties:
                  uri:
                    description: '`hf://OWNER/REPO[@REVISION]`, `pvc://CLAIM[/PATH]` or `s3://BUCKET[/PATH]`.'
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be hf://OWNER/REPO[@REVISION], pvc://CLAIM[/PATH] or s3://BUCKET[/PATH]
                      rule: self.matches(r'^(hf://[A-Za-z0-9_][A-Za-z0-9_.+=-]*(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)?(@[A-Za-z0-9_][A-Za-z0-9_.+=-]*(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)*)?|(pvc|s3)://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)*/?)$')
                  name:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be letters, digits and _.:/+-
                      rule: self.matches(r'^([A-Za-z0-9][A-Za-z0-9_.:/+-]*)$')
                    description: The name that clients ask for. By default, the repository or the last
                      folder of the uri.
                  aliases:
                    description: More names that clients may ask for. A change restarts the pods, in the
                      same revision.
                    items:
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: must be letters, digits and _.:/+@-
                        rule: self.matches(r'^([A-Za-z0-9_.:/+@-]+)$')
                    maxItems: 32
                    type: array
                  weightsSha256:
                    maxLength: 128
                    type: string
                    x-kubernetes-validations:
                    - message: must be 64 lower-case hex digits, as `kvseal fingerprint` prints
                      rule: self.matches(r'^([0-9a-f]{64})$')
                    description: If set, weights that measure otherwise stall the rollout.
                  tokenizerSha256:
                    maxLength: 128
                    type: string
                    x-kubernetes-validations:
                    - message: must be 64 lower-case hex digits, as `kvseal fingerprint` prints
                      rule: self.matches(r'^([0-9a-f]{64})$')
                    description: The same for the tokenizer. With all hashes and a digest, a Job only
                      resolves the branch.
                  adapters:
                    description: LoRA adapters, measured like weights.
                    items:
                      properties:
                        name:
                          description: The name that clients ask for.
                          maxLength: 253
                          type: string
                          x-kubernetes-validations:
                          - message: must be letters, digits and _.:/+-
                            rule: self.matches(r'^([A-Za-z0-9][A-Za-z0-9_.:/+-]*)$')
                        uri:
                          description: Where the adapter is, in any form that a model's uri may take.
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - message: must be hf://OWNER/REPO[@REVISION], pvc://CLAIM[/PATH] or s3://BUCKET[/PATH]
                            rule: self.matches(r'^(hf://[A-Za-z0-9_][A-Za-z0-9_.+=-]*(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)?(@[A-Za-z0-9_][A-Za-z0-9_.+=-]*(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)*)?|(pvc|s3)://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)*/?)$')
                        sha256:
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be 64 lower-case hex digits, as `kvseal fingerprint` prints
                            rule: self.matches(r'^([0-9a-f]{64})$')
                          description: If set, an adapter whose weights measure otherwise stalls the rollout.
                        tenants:
                          items:
                            maxLength: 512
                            minLength: 1
                            type: string
                          maxItems: 1000
                          type: array
                          description: Who may list and use it; `["*"]` is everyone. It takes effect without
                            a restart.
                      required:
                      - name
                      - uri
                      - tenants
                      type: object
                    maxItems: 16
                    type: array
                    x-kubernetes-validations:
                    - message: two entries have the same name
                      rule: self.all(a, self.exists_one(b, a.name == b.name))
                  draft:
                    properties:
                      uri:
                        description: Where the draft model is, in any form that a model's uri may take.
                        maxLength: 512
                        type: string
                        x-kubernetes-validations:
                        - message: must be hf://OWNER/REPO[@REVISION], pvc://CLAIM[/PATH] or s3://BUCKET[/PATH]
                          rule: self.matches(r'^(hf://[A-Za-z0-9_][A-Za-z0-9_.+=-]*(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)?(@[A-Za-z0-9_][A-Za-z0-9_.+=-]*(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)*)?|(pvc|s3)://[a-z0-9]([a-z0-9.-]*[a-z0-9])?(/[A-Za-z0-9_][A-Za-z0-9_.+=-]*)*/?)$')
                      sha256:
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be 64 lower-case hex digits, as `kvseal fingerprint` prints
                          rule: self.matches(r'^([0-9a-f]{64})$')
                        description: If set, a draft model whose weights measure otherwise stalls the
                          rollout.
                    required:
                    - uri
                    type: object
                    description: A separate model that proposes tokens, measured like weights. `engine.args`
                      say how.
                  credentialsSecretName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    description: 'A Secret whose entries become the env of each download: HF_TOKEN, HF_ENDPOINT,
                      AWS_*.'
                  cacheClaimName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    description: A volume claim that keeps downloads, so that pods need not repeat them.
                required:
                - uri
                type: object
                description: The model, which is measured before any pod serves it.
              engine:
                properties:
                  type:
                    default: vLLM
                    description: Which engine the image holds. `args` and `env` are that engine's own.
                    enum:
                    - vLLM
                    - SGLang
                    type: string
                  image:
                    description: The makers' own image. Its tag is resolved once, and pods run it by digest.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an image, such as vllm/vllm-openai:v0.35.0
                      rule: self.matches(r'^([a-z0-9][A-Za-z0-9._:/-]*(@sha256:[0-9a-f]{64})?)$')
                  args:
                    description: More arguments for the engine. Those that would undo a promise are refused.
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 128
                    type: array
                  env:
                    description: More environment for the engine.
                    items:
                      properties:
                        name:
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be the name of an environment variable
                            rule: self.matches(r'^([A-Za-z_][A-Za-z0-9_]*)$')
                          - message: 'refused: kvseal sets KVSEAL_* and PYTHONPATH itself'
                            rule: '!self.startsWith(''KVSEAL_'') && self != ''PYTHONPATH'''
                        value:
                          type: string
                        valueFrom:
                          description: The value is not part of the revision, so it must not change what
                            is computed.
                          properties:
                            secretKeyRef:
                              properties:
                                name:
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations:
                                  - message: 'must be an object''s name: lower-case letters, digits, ''-''
                                      and ''.'''
                                    rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                                key:
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                                optional:
                                  type: boolean
                              required:
                              - name
                              - key
                              type: object
                            fieldRef:
                              type: object
                              description: A field of the pod, such as `metadata.name`.
                              x-kubernetes-preserve-unknown-fields: true
                            resourceFieldRef:
                              type: object
                              description: A request or a limit of the engine, such as `limits.cpu`.
                              x-kubernetes-preserve-unknown-fields: true
                            configMapKeyRef:
                              description: 'Refused: its value could change under a revision; write the
                                value in spec.engine.env.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: its value could change under a revision; write the
                                  value in spec.engine.env'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            fileKeyRef:
                              description: 'Refused: its value could change under a revision; write the
                                value in spec.engine.env.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: its value could change under a revision; write the
                                  value in spec.engine.env'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                          type: object
                          x-kubernetes-validations:
                          - message: set exactly one of secretKeyRef, fieldRef, resourceFieldRef
                            rule: '[has(self.secretKeyRef), has(self.fieldRef), has(self.resourceFieldRef)].exists_one(x,
                              x)'
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: set value or valueFrom, not both
                        rule: '!has(self.value) || !has(self.valueFrom)'
                    maxItems: 128
                    type: array
                  nodes:
                    description: Pods in a replica. `args` give the parallelism of them all; `resources`
                      are each one's. The default is `1`.
                    maximum: 64
                    minimum: 1
                    type: integer
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                          x-kubernetes-int-or-string: true
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                          x-kubernetes-int-or-string: true
                        type: object
                      claims:
                        items:
                          properties:
                            name:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be an object''s name: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                            request:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be an object''s name: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                          required:
                          - name
                          type: object
                        maxItems: 32
                        type: array
                        description: The entries of `podTemplate.spec.resourceClaims` whose devices the
                          engine gets.
                    type: object
                    description: The engine's requests and limits, GPUs included. /dev/shm counts against
                      its memory.
                  volumeMounts:
                    description: Where the engine sees volumes of `podTemplate`. A ConfigMap's files are
                      in the revision.
                    items:
                      properties:
                        name:
                          maxLength: 63
                          type: string
                          x-kubernetes-validations:
                          - message: 'refused: names that start with kvseal- are the operator''s'
                            rule: '!self.startsWith(''kvseal-'')'
                        mountPath:
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - message: must be an absolute path, with no . or .. in it
                            rule: self.matches(r'^((/\.?[^/.][^/]*)+/?)$')
                          - message: 'refused: /kvseal holds the runtime, the keys and the measured model'
                            rule: '!self.startsWith(''/kvseal'')'
                        subPath:
                          type: string
                        readOnly:
                          type: boolean
                        subPathExpr:
                          description: 'Refused: what the engine sees could change under a revision; use
                            subPath.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'refused: what the engine sees could change under a revision; use
                              subPath'
                            rule: 'false'
                        mountPropagation:
                          description: 'Refused: it would open the node, or the engine''s own ports and
                            memory, to others.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'refused: it would open the node, or the engine''s own ports and
                              memory, to others'
                            rule: 'false'
                        recursiveReadOnly:
                          description: 'Refused: a serving pod has no use for it; leave it out.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'refused: a serving pod has no use for it; leave it out'
                            rule: 'false'
                        bindMountOptions:
                          description: 'Refused: a serving pod has no use for it; leave it out.'
                          items:
                            type: string
                          type: array
                          x-kubernetes-validations:
                          - message: 'refused: a serving pod has no use for it; leave it out'
                            rule: 'false'
                      required:
                      - name
                      - mountPath
                      type: object
                    maxItems: 32
                    type: array
                  securityContext:
                    properties:
                      capabilities:
                        properties:
                          add:
                            description: Only `IPC_LOCK`. The pod then needs the `privileged` Pod Security
                              level.
                            items:
                              maxLength: 64
                              type: string
                              x-kubernetes-validations:
                              - message: 'refused: an engine needs no capability but IPC_LOCK, for RDMA'
                                rule: self.matches(r'^(IPC_LOCK)$')
                            maxItems: 16
                            type: array
                          drop:
                            description: 'Refused: kvseal sets it, to keep the pod confined; leave it
                              out.'
                            items:
                              type: string
                            type: array
                            x-kubernetes-validations:
                            - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                              rule: 'false'
                        required:
                        - add
                        type: object
                      privileged:
                        description: 'Refused: it would open the node, or the engine''s own ports and
                          memory, to others.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: it would open the node, or the engine''s own ports and memory,
                            to others'
                          rule: 'false'
                      procMount:
                        description: 'Refused: it would open the node, or the engine''s own ports and
                          memory, to others.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: it would open the node, or the engine''s own ports and memory,
                            to others'
                          rule: 'false'
                      allowPrivilegeEscalation:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                      readOnlyRootFilesystem:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                      runAsNonRoot:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                      seccompProfile:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                      appArmorProfile:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                      seLinuxOptions:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                      runAsUser:
                        description: 'Refused: set it for the whole pod, in spec.podTemplate.spec.securityContext.'
                        type: integer
                        x-kubernetes-validations:
                        - message: 'refused: set it for the whole pod, in spec.podTemplate.spec.securityContext'
                          rule: 'false'
                      runAsGroup:
                        description: 'Refused: set it for the whole pod, in spec.podTemplate.spec.securityContext.'
                        type: integer
                        x-kubernetes-validations:
                        - message: 'refused: set it for the whole pod, in spec.podTemplate.spec.securityContext'
                          rule: 'false'
                      windowsOptions:
                        description: 'Refused: a serving pod has no use for it; leave it out.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: a serving pod has no use for it; leave it out'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    description: What the engine may do beyond the `restricted` Pod Security level.
                  command:
                    description: 'Refused: kvseal''s launcher starts the engine; put its flags in args.'
                    items:
                      type: string
                    type: array
                    x-kubernetes-validations:
                    - message: 'refused: kvseal''s launcher starts the engine; put its flags in args'
                      rule: 'false'
                  workingDir:
                    description: 'Refused: kvseal''s launcher starts the engine; put its flags in args.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'refused: kvseal''s launcher starts the engine; put its flags in args'
                      rule: 'false'
                  envFrom:
                    description: 'Refused: its value could change under a revision; write the value in
                      spec.engine.env.'
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    x-kubernetes-validations:
                    - message: 'refused: its value could change under a revision; write the value in spec.engine.env'
                      rule: 'false'
                  ports:
                    description: 'Refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                      for their timeouts.'
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    x-kubernetes-validations:
                    - message: 'refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                        for their timeouts'
                      rule: 'false'
                  startupProbe:
                    description: 'Refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                      for their timeouts.'
                    type: object
                    x-kubernetes-validations:
                    - message: 'refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                        for their timeouts'
                      rule: 'false'
                    x-kubernetes-preserve-unknown-fields: true
                  readinessProbe:
                    description: 'Refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                      for their timeouts.'
                    type: object
                    x-kubernetes-validations:
                    - message: 'refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                        for their timeouts'
                      rule: 'false'
                    x-kubernetes-preserve-unknown-fields: true
                  livenessProbe:
                    description: 'Refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                      for their timeouts.'
                    type: object
                    x-kubernetes-validations:
                    - message: 'refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                        for their timeouts'
                      rule: 'false'
                    x-kubernetes-preserve-unknown-fields: true
                  lifecycle:
                    description: 'Refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                      for their timeouts.'
                    type: object
                    x-kubernetes-validations:
                    - message: 'refused: the gate has the pod''s ports, probes and hooks; see spec.rollout
                        for their timeouts'
                      rule: 'false'
                    x-kubernetes-preserve-unknown-fields: true
                  imagePullPolicy:
                    description: 'Refused: pods run the image by its digest; leave it out.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'refused: pods run the image by its digest; leave it out'
                      rule: 'false'
                required:
                - image
                type: object
                x-kubernetes-validations:
                - fieldPath: .args
                  messageExpression: '''%s is refused: a file could hold any refused setting; pass its
                    settings as flags''.format([self.args.map(x, x.split(''='', 2)[0] in [''--config''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--config'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the served name is part of every boundary, so kvseal
                    sets it''.format([self.args.map(x, x.split(''='', 2)[0] in [''--served-model-name''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--served-model-name'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the engine serves the measured model and nothing
                    else''.format([self.args.map(x, x.split(''='', 2)[0] in [''--model'', ''--tokenizer'',
                    ''--hf-config-path'', ''--weight-transfer-config'', ''--model-share-config''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--model', '--tokenizer', '--hf-config-path', '--weight-transfer-config', '--model-share-config'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: a draft model must be measured, so name it under
                    model.draft''.format([self.args.map(x, x.split(''='', 2)[0] in [''--spec-model''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--spec-model'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: an adapter must be measured, so name it under model.adapters''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--enable-lora'', ''--lora-modules'', ''--default-mm-loras''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--enable-lora', '--lora-modules', '--default-mm-loras'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the engine is reached only by the gate, over plain
                    HTTP on a Unix socket''.format([self.args.map(x, x.split(''='', 2)[0] in [''--host'',
                    ''--port'', ''--uds'', ''--grpc'', ''--grpc-port'', ''--api-key'', ''--ssl-certfile'',
                    ''--ssl-keyfile''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--host', '--port', '--uds', '--grpc', '--grpc-port', '--api-key', '--ssl-certfile',
                    '--ssl-keyfile'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: salts are checked in one Python API server''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--api-server-count'', ''--headless'', ''--omni'', ''--data-parallel-multi-port-external-lb''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--api-server-count', '--headless', '--omni', '--data-parallel-multi-port-external-lb'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the model is verified in this pod alone''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--data-parallel-address''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--data-parallel-address'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: kvseal places the ranks itself; set engine.nodes,
                    or KVSEAL_NODES with no operator''.format([self.args.map(x, x.split(''='', 2)[0] in
                    [''--nnodes''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--nnodes'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: kvseal enforces boundaries through this hook''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--scheduler-cls'', ''--worker-cls'', ''--worker-extension-cls'',
                    ''--middleware''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--scheduler-cls', '--worker-cls', '--worker-extension-cls', '--middleware'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it would move cached state out of the engine unsealed''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--kv-transfer-config'', ''--kv-offloading-size'', ''--kv-offloading-backend'',
                    ''--ec-transfer-config''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--kv-transfer-config', '--kv-offloading-size', '--kv-offloading-backend', '--ec-transfer-config'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: its events publish salts and token ids''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--kv-events-config''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--kv-events-config'])
                - fieldPath: .args
                  messageExpression: '"%s is refused: its events publish the hashes of tenants'' media".format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--ec-events-config''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--ec-events-config'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it keeps a cache that all tenants share''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--mm-processor-cache-gb''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--mm-processor-cache-gb'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it would write prompts or outputs to the log''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--enable-log-requests'', ''--enable-log-outputs''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--enable-log-requests', '--enable-log-outputs'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: isolation is checked by the count of cached tokens''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--no-enable-prompt-tokens-details''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--no-enable-prompt-tokens-details'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it puts requests in an order of its own, so one
                    tenant could starve another''.format([self.args.map(x, x.split(''='', 2)[0] in [''--cache-aware-admission-window'',
                    ''--max-num-inflight-kv-loads'', ''--max-async-kv-loads-per-step''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--cache-aware-admission-window', '--max-num-inflight-kv-loads', '--max-async-kv-loads-per-step'])
                - fieldPath: .args
                  messageExpression: '"%s is refused: the engine''s own calls to a tool are outside every
                    boundary".format([self.args.map(x, x.split(''='', 2)[0] in [''--tool-server''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--tool-server'])
                - fieldPath: .args
                  messageExpression: '"%s is refused: it lets a request read the pod''s files".format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--allowed-local-media-path''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'vLLM' || !has(self.args) || !self.args.exists(x, x.split('=', 2)[0]
                    in ['--allowed-local-media-path'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: a file could hold any refused setting; pass its
                    settings as flags''.format([self.args.map(x, x.split(''='', 2)[0] in [''--config''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--config'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the served name is part of every boundary, so kvseal
                    sets it''.format([self.args.map(x, x.split(''='', 2)[0] in [''--served-model-name''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--served-model-name'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the engine serves the measured model and nothing
                    else''.format([self.args.map(x, x.split(''='', 2)[0] in [''--model'', ''--model-path'',
                    ''--tokenizer-path'', ''--custom-weight-loader'', ''--weight-cache-mode'', ''--decrypted-config-file'',
                    ''--delete-ckpt-after-loading'', ''--kt-weight-path'', ''--checkpoint-engine-wait-weights-before-ready'',
                    ''--modelopt-checkpoint-restore-path'', ''--remote-instance-weight-loader-start-seed-via-transfer-engine''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--model', '--model-path', '--tokenizer-path', '--custom-weight-loader',
                    '--weight-cache-mode', '--decrypted-config-file', '--delete-ckpt-after-loading', '--kt-weight-path',
                    '--checkpoint-engine-wait-weights-before-ready', '--modelopt-checkpoint-restore-path',
                    '--remote-instance-weight-loader-start-seed-via-transfer-engine'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: a draft model must be measured, so name it under
                    model.draft''.format([self.args.map(x, x.split(''='', 2)[0] in [''--speculative-draft-model-path'',
                    ''--decrypted-draft-config-file''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--speculative-draft-model-path', '--decrypted-draft-config-file'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: an adapter must be measured, so name it under model.adapters''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--enable-lora'', ''--lora-paths''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--enable-lora', '--lora-paths'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the engine is reached only by the gate, over plain
                    HTTP on a Unix socket''.format([self.args.map(x, x.split(''='', 2)[0] in [''--host'',
                    ''--port'', ''--api-key'', ''--admin-api-key'', ''--ssl-certfile'', ''--ssl-keyfile'',
                    ''--enable-ssl-refresh'', ''--enable-http2'', ''--grpc-mode'', ''--grpc-port'', ''--sidecar'',
                    ''--gated-launch-port'', ''--fastapi-root-path''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--host', '--port', '--api-key', '--admin-api-key', '--ssl-certfile', '--ssl-keyfile',
                    '--enable-ssl-refresh', '--enable-http2', '--grpc-mode', '--grpc-port', '--sidecar',
                    '--gated-launch-port', '--fastapi-root-path'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: salts are checked in one Python API server''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--tokenizer-worker-num'', ''--use-ray''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--tokenizer-worker-num', '--use-ray'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: kvseal places the ranks itself; set engine.nodes,
                    or KVSEAL_NODES with no operator''.format([self.args.map(x, x.split(''='', 2)[0] in
                    [''--nnodes'', ''--node-rank'', ''--dist-init-addr'', ''--nccl-init-addr''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--nnodes', '--node-rank', '--dist-init-addr', '--nccl-init-addr'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: the model is verified in this pod alone''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--encoder-only'', ''--language-only'', ''--elastic-ep-backend'',
                    ''--decoupled-spec-role''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--encoder-only', '--language-only', '--elastic-ep-backend', '--decoupled-spec-role'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: kvseal enforces boundaries through this hook''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--radix-cache-backend'', ''--warmups''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--radix-cache-backend', '--warmups'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it would move cached state out of the engine unsealed''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--enable-hierarchical-cache'', ''--enable-hicache'', ''--hicache-storage-backend'',
                    ''--hicache-storage-backend-extra-config'', ''--hicache-host-memory-mode'', ''--hicache-write-policy'',
                    ''--hicache-storage-prefetch-policy'', ''--hicache-storage-key-scheme'', ''--enable-lmcache'',
                    ''--enable-flexkv'', ''--enable-unified-cache-external-linker'', ''--enable-hisparse'',
                    ''--disaggregation-mode'', ''--disaggregation-decode-retraction-backup'', ''--enable-pd-role-switch'',
                    ''--checkpoint-prepare-on-startup''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--enable-hierarchical-cache', '--enable-hicache', '--hicache-storage-backend',
                    '--hicache-storage-backend-extra-config', '--hicache-host-memory-mode', '--hicache-write-policy',
                    '--hicache-storage-prefetch-policy', '--hicache-storage-key-scheme', '--enable-lmcache',
                    '--enable-flexkv', '--enable-unified-cache-external-linker', '--enable-hisparse',
                    '--disaggregation-mode', '--disaggregation-decode-retraction-backup', '--enable-pd-role-switch',
                    '--checkpoint-prepare-on-startup'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: its events publish salts and token ids''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--kv-events-config''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--kv-events-config'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it keeps a cache that all tenants share''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--enable-response-store'', ''--enable-session-radix-cache'',
                    ''--enable-streaming-session'', ''--enable-mm-global-cache'', ''--enable-prefix-mm-cache'',
                    ''--trust-mm-content-hashes''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--enable-response-store', '--enable-session-radix-cache', '--enable-streaming-session',
                    '--enable-mm-global-cache', '--enable-prefix-mm-cache', '--trust-mm-content-hashes'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it would write prompts or outputs to the log''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--log-requests'', ''--crash-dump-folder'', ''--export-metrics-to-file'',
                    ''--debug-tensor-dump-output-folder'', ''--debug-tensor-dump-input-file'', ''--msprobe-dump-config'',
                    ''--forward-hooks''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--log-requests', '--crash-dump-folder', '--export-metrics-to-file', '--debug-tensor-dump-output-folder',
                    '--debug-tensor-dump-input-file', '--msprobe-dump-config', '--forward-hooks'])
                - fieldPath: .args
                  messageExpression: '"%s is refused: the engine''s own calls to a tool are outside every
                    boundary".format([self.args.map(x, x.split(''='', 2)[0] in [''--tool-server''], x.split(''='',
                    2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--tool-server'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: it lets a request run its own code in the engine''.format([self.args.map(x,
                    x.split(''='', 2)[0] in [''--enable-custom-logit-processor'', ''--trust-request-chat-template''],
                    x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--enable-custom-logit-processor', '--trust-request-chat-template'])
                - fieldPath: .args
                  messageExpression: '''%s is refused: kvseal cannot yet check or scrub the state that
                    it keeps''.format([self.args.map(x, x.split(''='', 2)[0] in [''--enable-multi-layer-eagle'',
                    ''--dllm-algorithm'', ''--enable-unified-memory'', ''--enable-memory-saver'', ''--enable-page-major-kv-layout'',
                    ''--enable-kv-cache-sharding'', ''--enable-prefill-cp'', ''--kv-canary'', ''--enable-int8-mamba-checkpoint'',
                    ''--enable-linear-replayssm'', ''--enable-linear-replayssm-spec'', ''--enable-return-routed-experts'',
                    ''--enable-return-indexer-topk''], x.split(''='', 2)[0])[0]])'
                  rule: self.type != 'SGLang' || !has(self.args) || !self.args.exists(x, x.split('=',
                    2)[0] in ['--enable-multi-layer-eagle', '--dllm-algorithm', '--enable-unified-memory',
                    '--enable-memory-saver', '--enable-page-major-kv-layout', '--enable-kv-cache-sharding',
                    '--enable-prefill-cp', '--kv-canary', '--enable-int8-mamba-checkpoint', '--enable-linear-replayssm',
                    '--enable-linear-replayssm-spec', '--enable-return-routed-experts', '--enable-return-indexer-topk'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: it opens routes that replace weights and run code
                    in the workers''.format([self.env.map(x, x.name in [''VLLM_SERVER_DEV_MODE''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_SERVER_DEV_MODE'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: the engine serves the measured model and nothing
                    else''.format([self.env.map(x, x.name in [''VLLM_MODEL_REDIRECT_PATH''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_MODEL_REDIRECT_PATH'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: an adapter must be measured, so name it under model.adapters''.format([self.env.map(x,
                    x.name in [''VLLM_ALLOW_RUNTIME_LORA_UPDATING''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_ALLOW_RUNTIME_LORA_UPDATING'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: the engine is reached only by the gate, over plain
                    HTTP on a Unix socket''.format([self.env.map(x, x.name in [''VLLM_API_KEY''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_API_KEY'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: salts are checked in one Python API server''.format([self.env.map(x,
                    x.name in [''VLLM_USE_RUST_FRONTEND''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_USE_RUST_FRONTEND'])
                - fieldPath: .env
                  messageExpression: '"%s is refused: it lets the engine''s processes send each other
                    code".format([self.env.map(x, x.name in [''VLLM_ALLOW_INSECURE_SERIALIZATION''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_ALLOW_INSECURE_SERIALIZATION'])
                - fieldPath: .env
                  messageExpression: '"%s is refused: one tenant could name another''s request".format([self.env.map(x,
                    x.name in [''VLLM_DISABLE_REQUEST_ID_RANDOMIZATION''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_DISABLE_REQUEST_ID_RANDOMIZATION'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: it keeps a cache that all tenants share''.format([self.env.map(x,
                    x.name in [''VLLM_ENABLE_RESPONSES_API_STORE'', ''VLLM_MEDIA_CACHE'', ''VLLM_V1_USE_OUTLINES_CACHE''],
                    x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_ENABLE_RESPONSES_API_STORE',
                    'VLLM_MEDIA_CACHE', 'VLLM_V1_USE_OUTLINES_CACHE'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: it would write prompts or outputs to the log''.format([self.env.map(x,
                    x.name in [''VLLM_DEBUG_LOG_API_SERVER_RESPONSE''], x.name)[0]])'
                  rule: self.type != 'vLLM' || !has(self.env) || !self.env.exists(x, x.name in ['VLLM_DEBUG_LOG_API_SERVER_RESPONSE'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: the engine serves the measured model and nothing
                    else''.format([self.env.map(x, x.name in [''SGLANG_USE_MODELSCOPE''], x.name)[0]])'
                  rule: self.type != 'SGLang' || !has(self.env) || !self.env.exists(x, x.name in ['SGLANG_USE_MODELSCOPE'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: the engine is reached only by the gate, over plain
                    HTTP on a Unix socket''.format([self.env.map(x, x.name in [''SGLANG_GRPC_PORT''],
                    x.name)[0]])'
                  rule: self.type != 'SGLang' || !has(self.env) || !self.env.exists(x, x.name in ['SGLANG_GRPC_PORT'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: salts are checked in one Python API server''.format([self.env.map(x,
                    x.name in [''SGLANG_RUST_SERVER''], x.name)[0]])'
                  rule: self.type != 'SGLang' || !has(self.env) || !self.env.exists(x, x.name in ['SGLANG_RUST_SERVER'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: it would move cached state out of the engine unsealed''.format([self.env.map(x,
                    x.name in [''SGLANG_CUDA_COREDUMP''], x.name)[0]])'
                  rule: self.type != 'SGLang' || !has(self.env) || !self.env.exists(x, x.name in ['SGLANG_CUDA_COREDUMP'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: kvseal cannot yet check or scrub the state that
                    it keeps''.format([self.env.map(x, x.name in [''SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT''],
                    x.name)[0]])'
                  rule: self.type != 'SGLang' || !has(self.env) || !self.env.exists(x, x.name in ['SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT'])
                - fieldPath: .env
                  messageExpression: '''%s is refused: it would write prompts or outputs to the log''.format([self.env.map(x,
                    x.name in [''DUMPER_ENABLE'', ''DUMPER_SERVER_PORT''], x.name)[0]])'
                  rule: self.type != 'SGLang' || !has(self.env) || !self.env.exists(x, x.name in ['DUMPER_ENABLE',
                    'DUMPER_SERVER_PORT'])
                - fieldPath: .env
                  messageExpression: '"%s is refused: the engine''s own calls to a tool are outside every
                    boundary".format([self.env.map(x, x.name in [''EXA_API_KEY''], x.name)[0]])'
                  rule: self.type != 'SGLang' || !has(self.env) || !self.env.exists(x, x.name in ['EXA_API_KEY'])
                description: The engine that serves it.
              identity:
                properties:
                  apiKeys:
                    properties:
                      secretName:
                        description: 'A Secret with an entry for each tenant: its keys, or their `sha256:`
                          digests, one a line.'
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    required:
                    - secretName
                    type: object
                    description: Each request's key names its tenant.
                  jwt:
                    properties:
                      issuer:
                        description: What a token's `iss` must be.
                        maxLength: 512
                        minLength: 1
                        type: string
                      audience:
                        description: What a token's `aud` must hold.
                        maxLength: 512
                        minLength: 1
                        type: string
                      audienceClaim:
                        maxLength: 512
                        minLength: 1
                        type: string
                        description: The claim, or a JSON Pointer, to read in place of `aud`. Cognito
                          needs `client_id`.
                      jwksUrl:
                        maxLength: 512
                        type: string
                        x-kubernetes-validations:
                        - message: must be an https URL
                          rule: self.matches(r'^(https://\S+)$')
                        description: Where the issuer publishes its keys.
                      jwksSecretName:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                        description: A Secret whose entry `jwks.json` holds the issuer's keys.
                      algorithms:
                        description: The signatures that are accepted. By default, RS256 and ES256.
                        items:
                          enum:
                          - RS256
                          - RS384
                          - RS512
                          - PS256
                          - PS384
                          - PS512
                          - ES256
                          - ES384
                          - ES512
                          - EdDSA
                          type: string
                        maxItems: 10
                        type: array
                      tenantClaim:
                        maxLength: 512
                        minLength: 1
                        type: string
                        description: The claim that names the tenant, or a JSON Pointer to it. By default,
                          `sub`.
                      userClaim:
                        maxLength: 512
                        minLength: 1
                        type: string
                        description: The claim that names the user. By default, `sub`.
                      agentClaim:
                        maxLength: 512
                        minLength: 1
                        type: string
                        description: The claim that names the agent.
                    required:
                    - issuer
                    - audience
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of jwksUrl, jwksSecretName
                      rule: '[has(self.jwksUrl), has(self.jwksSecretName)].exists_one(x, x)'
                    description: Each request carries a signed token.
                  header:
                    properties:
                      tenantHeader:
                        description: The header in which a gateway names the tenant.
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be a header's name
                          rule: self.matches(r'^([A-Za-z0-9][A-Za-z0-9_-]*)$')
                      userHeader:
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be a header's name
                          rule: self.matches(r'^([A-Za-z0-9][A-Za-z0-9_-]*)$')
                        description: The header in which it names the user.
                      agentHeader:
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be a header's name
                          rule: self.matches(r'^([A-Za-z0-9][A-Za-z0-9_-]*)$')
                        description: The header in which it names the agent.
                      secretName:
                        description: A Secret whose entry `keys` holds the gateway's bearer tokens, or
                          their digests.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    required:
                    - tenantHeader
                    - secretName
                    type: object
                    description: A gateway, which proves itself with its own key, names the tenant in
                      a header.
                type: object
                description: How a request's tenant is known.
                x-kubernetes-validations:
                - message: set exactly one of apiKeys, jwt, header
                  rule: '[has(self.apiKeys), has(self.jwt), has(self.header)].exists_one(x, x)'
              tenants:
                additionalProperties:
                  properties:
                    blocked:
                      default: false
                      description: Its requests are refused, and what it has cached is purged.
                      type: boolean
                    cache:
                      default: true
                      description: The kill switch, for this tenant.
                      type: boolean
                    scope:
                      enum:
                      - Tenant
                      - User
                      - Session
                      - Request
                      type: string
                      description: A narrower scope than `cache.scope`. A wider one has no effect.
                    weight:
                      description: Its share of a busy engine's tokens, beside the weights of the other
                        tenants that wait. The default is `1`.
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                    maxRequests:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: Its requests in flight on each replica, in place of `gate.maxTenantRequests`.
                  type: object
                description: Settings for single tenants, by name. They take effect without a restart.
                maxProperties: 10000
                type: object
                x-kubernetes-validations:
                - message: a tenant's name must not be empty
                  rule: '!('''' in self)'
              cache:
                properties:
                  enabled:
                    default: true
                    description: The kill switch. The annotation `kvseal.io/cache-disabled` also turns
                      it off.
                    type: boolean
                  scope:
                    default: Tenant
                    description: Who shares a boundary. A request that lacks what its scope needs gets
                      one of its own.
                    enum:
                    - Tenant
                    - User
                    - Session
                    - Request
                    type: string
                  ttl:
                    default: 10m
                    description: How long cached state lasts unused.
                    maxLength: 24
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h, and at least 1s
                      rule: self != '' && self.matches('^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$')
                        && duration(self) >= duration('1s')
                  epoch:
                    default: 15m
                    description: How long a conversation keeps one salt. After that, it starts with a
                      cold cache.
                    maxLength: 24
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h, and at least 1s
                      rule: self != '' && self.matches('^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$')
                        && duration(self) >= duration('1s')
                  scrub:
                    default: Deferred
                    description: Whether an unreferenced block stays cached for its owner, or is zeroed
                      at once.
                    enum:
                    - Deferred
                    - Immediate
                    type: string
                  batching:
                    default: Shared
                    description: Whether boundaries share a step. They never share a block.
                    enum:
                    - Shared
                    - PerBoundary
                    type: string
                  store:
                    properties:
                      url:
                        maxLength: 512
                        type: string
                        x-kubernetes-validations:
                        - message: must be a redis:// or rediss:// URL
                          rule: self.matches(r'^((redis|valkey)s?(\+sentinel)?://\S+)$')
                        - message: holds a login; put such a URL in a Secret, and name that in secretName
                          rule: '!self.matches(''@|password='')'
                        description: A Redis or Valkey URL without a login.
                      secretName:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                        description: A Secret whose entry `url` holds the URL, with its login.
                      maxWriteRate:
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - message: must be bytes a second, such as 200Mi
                          rule: self.matches(r'^([1-9][0-9]{0,8}(Ki|Mi|Gi))$')
                        description: Bytes a second for each pod, such as `200Mi`. Saves past it are dropped
                          and counted.
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of url, secretName
                      rule: '[has(self.url), has(self.secretName)].exists_one(x, x)'
                    description: 'Where sealed KV is kept, for other replicas and after restarts. Unset:
                      engine memory only.'
                type: object
                description: What is cached, for whom, and for how long.
                default: {}
              keys:
                properties:
                  rotateEvery:
                    default: 24h
                    description: How often the sealing key is replaced. No pod restarts, and no cache
                      goes cold.
                    maxLength: 24
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h, and at least 1m
                      rule: self != '' && self.matches('^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$')
                        && duration(self) >= duration('1m')
                  secretName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    description: A Secret with 32 bytes or more in `key`. Keys rotate when it changes,
                      not by the clock.
                type: object
                description: The keyring, which the operator makes and keeps in a Secret.
                default: {}
              gate:
                properties:
                  tlsSecretName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    description: A `kubernetes.io/tls` Secret. With it, port 8000 speaks HTTPS.
                  mediaHosts:
                    description: The hosts from which a request may have the engine fetch media.
                    items:
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                        rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    maxItems: 64
                    type: array
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                          x-kubernetes-int-or-string: true
                        type: object
                      limits:
                        additionalProperties:
                          minimum: 0
                          pattern: ^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?$
                          x-kubernetes-int-or-string: true
                        type: object
                    type: object
                    description: The gate's requests and limits.
                  allowedOrigins:
                    description: The sites whose pages may call the gate from a browser; `["*"]` is any.
                    items:
                      maxLength: 300
                      type: string
                      x-kubernetes-validations:
                      - message: must be like https://app.example.com, with no path, or *
                        rule: self.matches(r'^(\*|[A-Za-z][A-Za-z0-9+.-]*://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?/?)$')
                    maxItems: 64
                    type: array
                  passFields:
                    description: Fields of a newer engine to pass on unread. One that would undo a promise
                      stays refused.
                    items:
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: must be a field such as new_knob, or messages.weight
                        rule: self.matches(r'^([A-Za-z_][A-Za-z0-9_-]*(\.[A-Za-z_][A-Za-z0-9_-]*)*)$')
                    maxItems: 64
                    type: array
                  maxTenantRequests:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: A tenant's requests in flight on each replica (2048). More get 429. No
                      pod restarts.
                  routing:
                    description: '`Affinity` serves each conversation where its cache is; `None`, where
                      a request arrives. The default is `Affinity`.'
                    enum:
                    - Affinity
                    - None
                    type: string
                type: object
                description: The container that stands in front of the engine.
              region:
                maxLength: 63
                type: string
                x-kubernetes-validations:
                - message: must be a value that a label can have
                  rule: self.matches(r'^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)$')
                description: By default, the region label of the node that measured the model, or else
                  `none`.
              zone:
                maxLength: 63
                type: string
                x-kubernetes-validations:
                - message: must be a value that a label can have
                  rule: self.matches(r'^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)$')
                description: Pods keep off nodes whose region or zone label says otherwise.
              podTemplate:
                properties:
                  metadata:
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: keys that start with kvseal.io/ are the operator''s'
                          rule: self.all(key, !key.startsWith('kvseal.io/'))
                      annotations:
                        additionalProperties:
                          type: string
                        maxProperties: 64
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: keys that start with kvseal.io/ are the operator''s'
                          rule: self.all(key, !key.startsWith('kvseal.io/'))
                    type: object
                  spec:
                    properties:
                      nodeSelector:
                        additionalProperties:
                          type: string
                        type: object
                      affinity:
                        type: object
                        description: Jobs get its node affinity alone.
                        x-kubernetes-preserve-unknown-fields: true
                      tolerations:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      topologySpreadConstraints:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        description: Not for Jobs.
                      priorityClassName:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      runtimeClassName:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      schedulerName:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      serviceAccountName:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                        description: Its token is not mounted.
                      imagePullSecrets:
                        items:
                          properties:
                            name:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be an object''s name: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                          required:
                          - name
                          type: object
                        maxItems: 16
                        type: array
                      volumes:
                        items:
                          properties:
                            name:
                              maxLength: 63
                              type: string
                              x-kubernetes-validations:
                              - message: 'refused: names that start with kvseal- are the operator''s'
                                rule: '!self.startsWith(''kvseal-'')'
                            emptyDir:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            configMap:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            secret:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            persistentVolumeClaim:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            projected:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            csi:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            ephemeral:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            image:
                              properties:
                                reference:
                                  maxLength: 512
                                  type: string
                                  x-kubernetes-validations:
                                  - message: must end in @sha256:DIGEST, since a tag could change under
                                      a revision
                                    rule: self.matches(r'^(\S+@sha256:[0-9a-f]{64})$')
                                pullPolicy:
                                  enum:
                                  - Always
                                  - Never
                                  - IfNotPresent
                                  type: string
                              required:
                              - reference
                              type: object
                            hostPath:
                              description: 'Refused: it would open the node''s files to the engine; use
                                a claim on a local PersistentVolume.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: it would open the node''s files to the engine; use
                                  a claim on a local PersistentVolume'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            downwardAPI:
                              description: 'Refused: use a projected volume, with it as a source.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: use a projected volume, with it as a source'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            nfs:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            iscsi:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            fc:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            rbd:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            cephfs:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            glusterfs:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            cinder:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            flexVolume:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            flocker:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            quobyte:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            scaleIO:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            storageos:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            awsElasticBlockStore:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            azureDisk:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            azureFile:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            gcePersistentDisk:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            photonPersistentDisk:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            portworxVolume:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            vsphereVolume:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                            gitRepo:
                              description: 'Refused: the restricted Pod Security level forbids it; use
                                a persistentVolumeClaim.'
                              type: object
                              x-kubernetes-validations:
                              - message: 'refused: the restricted Pod Security level forbids it; use a
                                  persistentVolumeClaim'
                                rule: 'false'
                              x-kubernetes-preserve-unknown-fields: true
                          required:
                          - name
                          type: object
                          x-kubernetes-validations:
                          - message: set exactly one of emptyDir, configMap, secret, persistentVolumeClaim,
                              projected, csi, ephemeral, image
                            rule: '[has(self.emptyDir), has(self.configMap), has(self.secret), has(self.persistentVolumeClaim),
                              has(self.projected), has(self.csi), has(self.ephemeral), has(self.image)].exists_one(x,
                              x)'
                        maxItems: 32
                        type: array
                        description: For `engine.volumeMounts`. Not for Jobs.
                      resourceClaims:
                        items:
                          properties:
                            name:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be an object''s name: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                            resourceClaimName:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be an object''s name: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                            resourceClaimTemplateName:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be an object''s name: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                          required:
                          - name
                          type: object
                          x-kubernetes-validations:
                          - message: set exactly one of resourceClaimName, resourceClaimTemplateName
                            rule: '[has(self.resourceClaimName), has(self.resourceClaimTemplateName)].exists_one(x,
                              x)'
                        maxItems: 32
                        type: array
                        description: Devices for `engine.resources.claims`. Not for Jobs.
                      securityContext:
                        properties:
                          runAsUser:
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                            x-kubernetes-validations:
                            - message: 'refused: nothing in the pod runs as root'
                              rule: self != 0
                            description: By default 65532, or the id that the cluster assigns. The same
                              holds for the group.
                          runAsGroup:
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                          fsGroup:
                            maximum: 2147483647
                            minimum: 0
                            type: integer
                            description: By default the same, if the pod writes to a claim.
                          fsGroupChangePolicy:
                            enum:
                            - OnRootMismatch
                            - Always
                            type: string
                          supplementalGroups:
                            items:
                              maximum: 2147483647
                              minimum: 0
                              type: integer
                            maxItems: 64
                            type: array
                            description: For files and devices that only a group may open.
                          supplementalGroupsPolicy:
                            enum:
                            - Merge
                            - Strict
                            type: string
                          seLinuxChangePolicy:
                            enum:
                            - MountOption
                            - Recursive
                            type: string
                          runAsNonRoot:
                            description: 'Refused: kvseal sets it, to keep the pod confined; leave it
                              out.'
                            type: boolean
                            x-kubernetes-validations:
                            - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                              rule: 'false'
                          seccompProfile:
                            description: 'Refused: kvseal sets it, to keep the pod confined; leave it
                              out.'
                            type: object
                            x-kubernetes-validations:
                            - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                              rule: 'false'
                            x-kubernetes-preserve-unknown-fields: true
                          appArmorProfile:
                            description: 'Refused: kvseal sets it, to keep the pod confined; leave it
                              out.'
                            type: object
                            x-kubernetes-validations:
                            - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                              rule: 'false'
                            x-kubernetes-preserve-unknown-fields: true
                          seLinuxOptions:
                            description: 'Refused: kvseal sets it, to keep the pod confined; leave it
                              out.'
                            type: object
                            x-kubernetes-validations:
                            - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                              rule: 'false'
                            x-kubernetes-preserve-unknown-fields: true
                          sysctls:
                            description: 'Refused: a serving pod has no use for it; leave it out.'
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                            x-kubernetes-validations:
                            - message: 'refused: a serving pod has no use for it; leave it out'
                              rule: 'false'
                          windowsOptions:
                            description: 'Refused: a serving pod has no use for it; leave it out.'
                            type: object
                            x-kubernetes-validations:
                            - message: 'refused: a serving pod has no use for it; leave it out'
                              rule: 'false'
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        description: Who the pods run as.
                      hostUsers:
                        type: boolean
                      hostAliases:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      dnsPolicy:
                        enum:
                        - ClusterFirst
                        - Default
                        - None
                        type: string
                      dnsConfig:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      hostNetwork:
                        description: 'Refused: it would open the node, or the engine''s own ports and
                          memory, to others.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: it would open the node, or the engine''s own ports and memory,
                            to others'
                          rule: 'false'
                      hostPID:
                        description: 'Refused: it would open the node, or the engine''s own ports and
                          memory, to others.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: it would open the node, or the engine''s own ports and memory,
                            to others'
                          rule: 'false'
                      shareProcessNamespace:
                        description: 'Refused: it would open the node, or the engine''s own ports and
                          memory, to others.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: it would open the node, or the engine''s own ports and memory,
                            to others'
                          rule: 'false'
                      hostIPC:
                        description: 'Refused: the node''s other pods could read the engine''s shared
                          memory; /dev/shm is large without it.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: the node''s other pods could read the engine''s shared memory;
                            /dev/shm is large without it'
                          rule: 'false'
                      containers:
                        description: 'Refused: another container could read the keys or reach the engine;
                          the engine''s is spec.engine.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        x-kubernetes-validations:
                        - message: 'refused: another container could read the keys or reach the engine;
                            the engine''s is spec.engine'
                          rule: 'false'
                      initContainers:
                        description: 'Refused: another container could read the keys or reach the engine;
                          the engine''s is spec.engine.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        x-kubernetes-validations:
                        - message: 'refused: another container could read the keys or reach the engine;
                            the engine''s is spec.engine'
                          rule: 'false'
                      ephemeralContainers:
                        description: 'Refused: another container could read the keys or reach the engine;
                          the engine''s is spec.engine.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        x-kubernetes-validations:
                        - message: 'refused: another container could read the keys or reach the engine;
                            the engine''s is spec.engine'
                          rule: 'false'
                      automountServiceAccountToken:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                      enableServiceLinks:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                      restartPolicy:
                        description: 'Refused: kvseal sets it, to keep the pod confined; leave it out.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: kvseal sets it, to keep the pod confined; leave it out'
                          rule: 'false'
                      terminationGracePeriodSeconds:
                        description: 'Refused: use spec.rollout.drainTimeout.'
                        type: integer
                        x-kubernetes-validations:
                        - message: 'refused: use spec.rollout.drainTimeout'
                          rule: 'false'
                      nodeName:
                        description: 'Refused: it would pass over the region and the zone; use nodeSelector.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: it would pass over the region and the zone; use nodeSelector'
                          rule: 'false'
                      priority:
                        description: 'Refused: use priorityClassName.'
                        type: integer
                        x-kubernetes-validations:
                        - message: 'refused: use priorityClassName'
                          rule: 'false'
                      preemptionPolicy:
                        description: 'Refused: use priorityClassName.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: use priorityClassName'
                          rule: 'false'
                      overhead:
                        description: 'Refused: use runtimeClassName.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: use runtimeClassName'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                      serviceAccount:
                        description: 'Refused: use serviceAccountName.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: use serviceAccountName'
                          rule: 'false'
                      resources:
                        description: 'Refused: use spec.engine.resources and spec.gate.resources.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: use spec.engine.resources and spec.gate.resources'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                      readinessGates:
                        description: 'Refused: it would hold up the Jobs and the rollouts, which purges
                          wait for.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        x-kubernetes-validations:
                        - message: 'refused: it would hold up the Jobs and the rollouts, which purges
                            wait for'
                          rule: 'false'
                      schedulingGates:
                        description: 'Refused: it would hold up the Jobs and the rollouts, which purges
                          wait for.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        x-kubernetes-validations:
                        - message: 'refused: it would hold up the Jobs and the rollouts, which purges
                            wait for'
                          rule: 'false'
                      schedulingGroup:
                        description: 'Refused: it would hold up the Jobs and the rollouts, which purges
                          wait for.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: it would hold up the Jobs and the rollouts, which purges
                            wait for'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                      evictionResponders:
                        description: 'Refused: it would hold up the Jobs and the rollouts, which purges
                          wait for.'
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                        x-kubernetes-validations:
                        - message: 'refused: it would hold up the Jobs and the rollouts, which purges
                            wait for'
                          rule: 'false'
                      activeDeadlineSeconds:
                        description: 'Refused: a serving pod has no use for it; leave it out.'
                        type: integer
                        x-kubernetes-validations:
                        - message: 'refused: a serving pod has no use for it; leave it out'
                          rule: 'false'
                      hostname:
                        description: 'Refused: a serving pod has no use for it; leave it out.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: a serving pod has no use for it; leave it out'
                          rule: 'false'
                      hostnameOverride:
                        description: 'Refused: a serving pod has no use for it; leave it out.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: a serving pod has no use for it; leave it out'
                          rule: 'false'
                      subdomain:
                        description: 'Refused: a serving pod has no use for it; leave it out.'
                        type: string
                        x-kubernetes-validations:
                        - message: 'refused: a serving pod has no use for it; leave it out'
                          rule: 'false'
                      setHostnameAsFQDN:
                        description: 'Refused: a serving pod has no use for it; leave it out.'
                        type: boolean
                        x-kubernetes-validations:
                        - message: 'refused: a serving pod has no use for it; leave it out'
                          rule: 'false'
                      os:
                        description: 'Refused: a serving pod has no use for it; leave it out.'
                        type: object
                        x-kubernetes-validations:
                        - message: 'refused: a serving pod has no use for it; leave it out'
                          rule: 'false'
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                type: object
                description: The parts of a pod that are yours to set. Jobs get them too.
              rollout:
                properties:
                  maxSurge:
                    maximum: 2147483647
                    minimum: 0
                    maxLength: 4
                    pattern: ^[0-9]{1,3}%$
                    default: 1
                    description: How many extra pods a rollout may make. With no spare GPU, set 0, and
                      maxUnavailable 1.
                    x-kubernetes-int-or-string: true
                  maxUnavailable:
                    maximum: 2147483647
                    minimum: 0
                    maxLength: 4
                    pattern: ^[0-9]{1,3}%$
                    default: 0
                    description: How many pods a rollout may take away first.
                    x-kubernetes-int-or-string: true
                  startupTimeout:
                    default: 30m
                    description: How long measuring a model, or starting a pod, may take before the rollout
                      is stalled.
                    maxLength: 24
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h, and at least 10s
                      rule: self != '' && self.matches('^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$')
                        && duration(self) >= duration('10s')
                  drainTimeout:
                    default: 5m
                    description: How long a pod that is being replaced may take to finish its requests.
                    maxLength: 24
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h, and at least 1s
                      rule: self != '' && self.matches('^([0-9]{1,5}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$')
                        && duration(self) >= duration('1s')
                  canary:
                    default: false
                    description: Hold a new revision at one pod until it is promoted.
                    type: boolean
                  dryRun:
                    description: Have the engine judge its flags and the model's config in a Job, before
                      any pod starts. The default is `true`.
                    type: boolean
                type: object
                description: How one revision replaces another.
                x-kubernetes-validations:
                - message: maxSurge and maxUnavailable are both 0, so no pod could be replaced; set one
                    to 1
                  rule: '!has(self.maxSurge) || ![self.maxSurge, self.maxUnavailable].all(n, type(n) ==
                    int ? n == 0 : n == ''0%'')'
                default: {}
              networkPolicy:
                properties:
                  clients:
                    description: The NetworkPolicy peers that may send requests.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    minItems: 1
                    type: array
                  monitors:
                    description: The peers that may reach the admin port, besides the operator.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                required:
                - clients
                type: object
                description: If set, only the peers that it names can reach the pods.
              disruptionBudget:
                properties:
                  minAvailable:
                    maximum: 2147483647
                    minimum: 0
                    maxLength: 4
                    pattern: ^[0-9]{1,3}%$
                    x-kubernetes-int-or-string: true
                  maxUnavailable:
                    maximum: 2147483647
                    minimum: 0
                    maxLength: 4
                    pattern: ^[0-9]{1,3}%$
                    x-kubernetes-int-or-string: true
                type: object
                x-kubernetes-validations:
                - message: set exactly one of minAvailable, maxUnavailable
                  rule: '[has(self.minAvailable), has(self.maxUnavailable)].exists_one(x, x)'
                description: If set, a PodDisruptionBudget.
            required:
            - model
            - engine
            - identity
            type: object
            x-kubernetes-validations:
            - message: cache.scope is User, but the identity names no user; use jwt, set header.userHeader,
                or use scope Tenant
              rule: self.cache.scope != 'User' || has(self.identity.jwt) || (has(self.identity.header)
                && has(self.identity.header.userHeader))
          status:
            properties:
              observedGeneration:
                default: -1
                type: integer
              conditions:
                description: Ready, Reconciling and Stalled, as kstatus reads them.
                items:
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    lastTransitionTime:
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
              warnings:
                description: 'What does not stop the resource, but may not do what you meant: an unknown
                  tenant, say.'
                items:
                  properties:
                    reason:
                      type: string
                    message:
                      type: string
                  required:
                  - reason
                  - message
                  type: object
                type: array
              replicas:
                default: 0
                type: integer
              readyReplicas:
                default: 0
                description: How many pods take requests.
                type: integer
              selector:
                type: string
              endpoint:
                type: string
                description: The base URL for clients inside the cluster.
              revision:
                properties:
                  uri:
                    description: The model's uri, as the spec gave it.
                    type: string
                  commit:
                    type: string
                    description: The hub commit that it stood for.
                  weightsSha256:
                    description: As `kvseal fingerprint` prints it.
                    type: string
                  tokenizerSha256:
                    description: As `kvseal fingerprint` prints it.
                    type: string
                  sizeBytes:
                    type: integer
                    description: The size of its files, if each pod downloads them and a Job has measured
                      them.
                  adapters:
                    items:
                      properties:
                        name:
                          type: string
                        uri:
                          type: string
                        commit:
                          type: string
                        weightsSha256:
                          type: string
                        sizeBytes:
                          type: integer
                      required: &id001
                      - name
                      - uri
                      - weightsSha256
                      type: object
                    type: array
                  draft:
                    properties:
                      uri:
                        type: string
                      commit:
                        type: string
                      weightsSha256:
                        type: string
                      sizeBytes:
                        type: integer
                    required: &id002
                    - uri
                    - weightsSha256
                    type: object
                  image:
                    description: The engine's image, as the spec gave it.
                    type: string
                  imageDigest:
                    description: What that stood for. Pods run the image by this digest.
                    type: string
                  nodeRegion:
                    type: string
                    description: The region label of the node that measured.
                  restart:
                    type: string
                    description: The last request to restart.
                  measuredAt:
                    format: date-time
                    type: string
                  id:
                    description: On pods, as the label kvseal.io/revision, and in every store key.
                    type: string
                  model:
                    description: The name that clients ask for.
                    type: string
                  engine:
                    default: vLLM
                    description: The engine's type.
                    type: string
                  region:
                    description: Cached state is never used outside it.
                    type: string
                  zone:
                    type: string
                  settings:
                    description: A digest of the engine's settings, and of which Secret holds identities.
                    type: string
                  configMaps:
                    type: string
                    description: A digest of what the engine can read from mounted ConfigMaps.
                  store:
                    properties:
                      url:
                        type: string
                      secretName:
                        type: string
                      location:
                        type: string
                        description: A digest of the Secret's URL without its login.
                    type: object
                required: &id003
                - uri
                - weightsSha256
                - tokenizerSha256
                - image
                - imageDigest
                - measuredAt
                - id
                - model
                - region
                - settings
                type: object
                description: The revision that is running, or is being rolled out.
              podTemplate:
                properties:
                  inputs:
                    description: A digest of the parts of the spec that it was made from.
                    type: string
                  text:
                    type: string
                required: &id004
                - inputs
                - text
                type: object
                description: That revision's pod template, kept so that a new operator restarts no pod.
              stable:
                description: What the other pods run while a canary is held.
                properties:
                  revision:
                    properties:
                      uri:
                        description: The model's uri, as the spec gave it.
                        type: string
                      commit:
                        type: string
                        description: The hub commit that it stood for.
                      weightsSha256:
                        description: As `kvseal fingerprint` prints it.
                        type: string
                      tokenizerSha256:
                        description: As `kvseal fingerprint` prints it.
                        type: string
                      sizeBytes:
                        type: integer
                        description: The size of its files, if each pod downloads them and a Job has measured
                          them.
                      adapters:
                        items:
                          properties:
                            name:
                              type: string
                            uri:
                              type: string
                            commit:
                              type: string
                            weightsSha256:
                              type: string
                            sizeBytes:
                              type: integer
                          required: *id001
                          type: object
                        type: array
                      draft:
                        properties:
                          uri:
                            type: string
                          commit:
                            type: string
                          weightsSha256:
                            type: string
                          sizeBytes:
                            type: integer
                        required: *id002
                        type: object
                      image:
                        description: The engine's image, as the spec gave it.
                        type: string
                      imageDigest:
                        description: What that stood for. Pods run the image by this digest.
                        type: string
                      nodeRegion:
                        type: string
                        description: The region label of the node that measured.
                      restart:
                        type: string
                        description: The last request to restart.
                      measuredAt:
                        format: date-time
                        type: string
                      id:
                        description: On pods, as the label kvseal.io/revision, and in every store key.
                        type: string
                      model:
                        description: The name that clients ask for.
                        type: string
                      engine:
                        default: vLLM
                        description: The engine's type.
                        type: string
                      region:
                        description: Cached state is never used outside it.
                        type: string
                      zone:
                        type: string
                      settings:
                        description: A digest of the engine's settings, and of which Secret holds identities.
                        type: string
                      configMaps:
                        type: string
                        description: A digest of what the engine can read from mounted ConfigMaps.
                      store:
                        properties:
                          url:
                            type: string
                          secretName:
                            type: string
                          location:
                            type: string
                            description: A digest of the Secret's URL without its login.
                        type: object
                    required: *id003
                    type: object
                  podTemplate:
                    properties:
                      inputs:
                        description: A digest of the parts of the spec that it was made from.
                        type: string
                      text:
                        type: string
                    required: *id004
                    type: object
                required: &id005
                - revision
                - podTemplate
                type: object
              previous:
                description: What the pods that a rollout has yet to replace run. Reverting to it keeps
                  them.
                items:
                  description: A revision, and the template that its pods were made from.
                  properties:
                    revision:
                      properties:
                        uri:
                          description: The model's uri, as the spec gave it.
                          type: string
                        commit:
                          type: string
                          description: The hub commit that it stood for.
                        weightsSha256:
                          description: As `kvseal fingerprint` prints it.
                          type: string
                        tokenizerSha256:
                          description: As `kvseal fingerprint` prints it.
                          type: string
                        sizeBytes:
                          type: integer
                          description: The size of its files, if each pod downloads them and a Job has
                            measured them.
                        adapters:
                          items:
                            properties:
                              name:
                                type: string
                              uri:
                                type: string
                              commit:
                                type: string
                              weightsSha256:
                                type: string
                              sizeBytes:
                                type: integer
                            required: *id001
                            type: object
                          type: array
                        draft:
                          properties:
                            uri:
                              type: string
                            commit:
                              type: string
                            weightsSha256:
                              type: string
                            sizeBytes:
                              type: integer
                          required: *id002
                          type: object
                        image:
                          description: The engine's image, as the spec gave it.
                          type: string
                        imageDigest:
                          description: What that stood for. Pods run the image by this digest.
                          type: string
                        nodeRegion:
                          type: string
                          description: The region label of the node that measured.
                        restart:
                          type: string
                          description: The last request to restart.
                        measuredAt:
                          format: date-time
                          type: string
                        id:
                          description: On pods, as the label kvseal.io/revision, and in every store key.
                          type: string
                        model:
                          description: The name that clients ask for.
                          type: string
                        engine:
                          default: vLLM
                          description: The engine's type.
                          type: string
                        region:
                          description: Cached state is never used outside it.
                          type: string
                        zone:
                          type: string
                        settings:
                          description: A digest of the engine's settings, and of which Secret holds identities.
                          type: string
                        configMaps:
                          type: string
                          description: A digest of what the engine can read from mounted ConfigMaps.
                        store:
                          properties:
                            url:
                              type: string
                            secretName:
                              type: string
                            location:
                              type: string
                              description: A digest of the Secret's URL without its login.
                          type: object
                      required: *id003
                      type: object
                    podTemplate:
                      properties:
                        inputs:
                          description: A digest of the parts of the spec that it was made from.
                          type: string
                        text:
                          type: string
                      required: *id004
                      type: object
                  required: *id005
                  type: object
                type: array
              retired:
                description: Earlier revisions whose purge has not ended.
                items:
                  properties:
                    id:
                      type: string
                    store:
                      properties:
                        url:
                          type: string
                        secretName:
                          type: string
                        location:
                          type: string
                          description: A digest of the Secret's URL without its login.
                      type: object
                  required:
                  - id
                  type: object
                type: array
              stoppedPods:
                description: Pods that have stopped, and the blocks that each zeroed, until a purge has
                  counted them.
                items:
                  properties:
                    name:
                      type: string
                    revision:
                      type: string
                    blocksZeroed:
                      type: integer
                  required:
                  - name
                  - revision
                  type: object
                type: array
              outdatedPods:
                description: Pods whose runtime is not the operator's. `kubectl kvseal restart` replaces
                  them.
                items:
                  type: string
                type: array
              keyId:
                type: string
                description: The key that new entries are sealed with.
              keyRotatedAt:
                format: date-time
                type: string
                description: When that key was first used.
              keyringId:
                type: string
                description: Changes only when the whole keyring is replaced.
              generation:
                default: 0
                description: Cached state of an earlier generation is never used.
                type: integer
              cache:
                properties:
                  enabled:
                    default: true
                    description: Whether the kill switch leaves caching on.
                    type: boolean
                  disabledTenants:
                    description: The tenants for which it is off.
                    items:
                      type: string
                    type: array
                  blockedTenants:
                    items:
                      type: string
                    type: array
                  tenantGenerations:
                    additionalProperties:
                      type: integer
                    type: object
                  identity:
                    type: string
                    description: A digest of the identity settings.
                  policy:
                    type: string
                    description: A digest of the policy that pods should follow.
                  changedAt:
                    format: date-time
                    type: string
                  confirmed:
                    default: false
                    description: Whether every pod follows that policy, and has zeroed what it no longer
                      allows.
                    type: boolean
                  unconfirmedPods:
                    description: The pods that have not confirmed.
                    items:
                      type: string
                    type: array
                type: object
                description: The policy, and whether the pods follow it.
                default: {}
              store:
                properties:
                  state:
                    description: '`Unknown` until a pod has tried it. `Failing` if it once answered, and
                      now fails any pod.


                      `Unused` if the model can have no hit from a store.'
                    enum:
                    - Unknown
                    - Answering
                    - Failing
                    - NeverAnswered
                    - Unused
                    type: string
                  error:
                    type: string
                    description: Why, in one pod's words.
                required:
                - state
                type: object
                description: The store, as the revision's pods find it.
              storeFiles:
                items:
                  description: The engine's mounts that hold what a store's URL names, such as a CA or
                    a password.
                  properties:
                    store:
                      properties:
                        url:
                          type: string
                        secretName:
                          type: string
                        location:
                          type: string
                          description: A digest of the Secret's URL without its login.
                      type: object
                    mounts:
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    volumes:
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                  required:
                  - store
                  - mounts
                  - volumes
                  type: object
                type: array
              tenants:
                description: The tenants that have API keys.
                items:
                  type: string
                type: array
              knownTenants:
                description: Of the tenants that settings name, those that have had a key or sent a request.
                items:
                  type: string
                type: array
              identityVersion:
                type: string
                description: The version of the identity's Secret that the pods were last told to read.
              adapters:
                additionalProperties:
                  items:
                    properties:
                      name:
                        type: string
                      uri:
                        type: string
                      commit:
                        type: string
                      weightsSha256:
                        type: string
                      sizeBytes:
                        type: integer
                      tenants:
                        items:
                          type: string
                        type: array
                    required:
                    - name
                    - uri
                    - weightsSha256
                    - tenants
                    type: object
                  type: array
                description: Who may use each adapter, for each revision that may have pods.
                type: object
              tenantsSeen:
                default: 0
                description: The most tenants that any one pod has seen. Behind a gateway, 1 is a warning
                  sign.
                type: integer
              owedPurges:
                description: CachePurges that the operator is about to create.
                items:
                  properties:
                    name:
                      type: string
                    reason:
                      type: string
                    tenant:
                      type: string
                  required:
                  - name
                  - reason
                  type: object
                type: array
              lastPurge:
                properties:
                  name:
                    type: string
                  outcome:
                    enum:
                    - Verified
                    - NothingMatched
                    - Unverified
                    type: string
                  entriesDeleted:
                    type: integer
                  completedAt:
                    format: date-time
                    type: string
                required:
                - name
                - outcome
                - entriesDeleted
                - completedAt
                type: object
                description: The name, outcome, count and time of the CachePurge that ended last.
            type: object
            default: {}
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$')
          message: 'metadata.name must suit a Service: a letter, then letters, digits and ''-'', 63 at
            most'
