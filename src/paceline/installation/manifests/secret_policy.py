"""An admission policy that limits `paceline-editor` to the Secrets of jobs. No role can do that."""

from typing import Any

from paceline.backends.kubernetes import conventions
from paceline.installation.manifests.names import manifest

GROUP_VERSION = "admissionregistration.k8s.io/v1"
# No such resource exists. The right to `use` it marks the users to whom the policy applies.
MARKER = "jobsecrets"
_NAME = "paceline-job-secrets"
_FILLED_IN = ["kubernetes.io/service-account-token", "bootstrap.kubernetes.io/token"]


def objects() -> list[dict[str, Any]]:
    there = "namespace(request.namespace)"
    is_editor = f"authorizer.group('paceline.dev').resource('{MARKER}').{there}.check('use')"
    # `paceline-editor` does not allow that, so the user has rights to the Secret from elsewhere.
    may_patch = (
        f"authorizer.group('').resource('secrets').{there}.name(request.name).check('patch')"
    )
    is_own = " || ".join(
        f"'{label}' in oldObject.metadata.labels"
        for label in (conventions.APPLIED_WITH_JOB, conventions.JOB)
    )
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["secrets"],
        "operations": ["CREATE", "UPDATE", "DELETE"],
    }
    validations = [
        {
            "expression": f"oldObject == null || (has(oldObject.metadata.labels) && ({is_own}))",
            "reason": "Forbidden",
            "message": "this Secret does not belong to a job, so paceline-editor may not change or "
            "delete it; choose another name, or ask an administrator to give it the label "
            f"{conventions.APPLIED_WITH_JOB}=true",
        },
        {
            "expression": f"object == null || !has(object.type) || !(object.type in {_FILLED_IN})",
            "reason": "Forbidden",
            "message": "paceline-editor may not create a Secret that is a cluster credential",
        },
    ]
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [
            {"name": "is-editor", "expression": f"{is_editor}.allowed() && !{may_patch}.allowed()"}
        ],
        "validations": validations,
    }
    binding = {"policyName": _NAME, "validationActions": ["Deny"]}
    return [
        manifest(GROUP_VERSION, "ValidatingAdmissionPolicy", _NAME, spec=policy),
        manifest(GROUP_VERSION, "ValidatingAdmissionPolicyBinding", _NAME, spec=binding),
    ]
