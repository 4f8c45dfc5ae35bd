# Generated from kvseal_operator.api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cachepurges.kvseal.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: kvseal.io
  scope: Namespaced
  names:
    kind: CachePurge
    plural: cachepurges
    singular: cachepurge
    categories:
    - kvseal
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Target
      type: string
      jsonPath: .spec.target
    - name: Outcome
      type: string
      jsonPath: .status.outcome
    - name: Entries
      type: integer
      jsonPath: .status.entriesDeleted
    - name: Blocks
      type: integer
      jsonPath: .status.blocksZeroed
    - name: Reason
      type: string
      jsonPath: .spec.reason
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A request to delete cached state, and the record of how that went.
        properties:
          apiVersion:
            type: string
          metadata:
            type: object
          kind:
            type: string
          spec:
            properties:
              target:
                description: The SecureInferenceDeployment, in this namespace.
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: 'must be an object''s name: lower-case letters, digits, ''-'' and ''.'''
                  rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
              reason:
                description: Why, for the audit log.
                maxLength: 1024
                minLength: 1
                type: string
              revision:
                maxLength: 64
                type: string
                x-kubernetes-validations:
                - message: must be a revision's id, as in status.revision.id
                  rule: self.matches(r'^([0-9a-f]{16})$')
                description: One revision's state.
              tenant:
                maxLength: 512
                minLength: 1
                type: string
                description: One tenant's state, by its name.
              all:
                type: boolean
                x-kubernetes-validations:
                - message: must be true, or left out
                  rule: self
                description: Everything.
            required:
            - target
            - reason
            type: object
            x-kubernetes-validations:
            - message: set exactly one of revision, tenant, all
              rule: '[has(self.revision), has(self.tenant), has(self.all)].exists_one(x, x)'
            - message: a CachePurge cannot be changed; create another
              rule: self == oldSelf
          status:
            properties:
              observedGeneration:
                default: -1
                type: integer
              conditions:
                description: Stalled if it is Unverified, or if a name that a person gave matched nothing.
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
              outcome:
                enum:
                - Verified
                - NothingMatched
                - Unverified
                type: string
                description: Verified or NothingMatched if a rescan found no entry left. Otherwise, Unverified.
              message:
                type: string
                description: What it is waiting for, or why it ended as it did.
              generation:
                type: integer
                description: The generation that this purge raised. What is older is deleted.
              drain:
                properties:
                  startedAt:
                    format: date-time
                    type: string
                  zeroedBefore:
                    additionalProperties:
                      type: integer
                    description: Each pod's count of its target's purged blocks when the purge started.
                    type: object
                  ended:
                    default: false
                    type: boolean
                  unconfirmedPods:
                    items:
                      type: string
                    type: array
                required:
                - startedAt
                type: object
                description: The wait for pods to finish older work.
              entriesDeleted:
                default: 0
                description: From the store.
                type: integer
              blocksZeroed:
                default: 0
                description: In the memory of engines, as they ran or as they stopped. Each pod's part
                  counts as one.
                type: integer
              podsConfirmed:
                default: 0
                description: How many pods confirmed that they hold nothing older.
                type: integer
              completedAt:
                format: date-time
                type: string
            type: object
            default: {}
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.target
