"""The errors that launchers and jobs raise. Their messages are written for the user."""


class ClusterError(Exception):
    """The cluster cannot do what was asked."""


class ClusterUnavailable(ClusterError):
    """The cluster did not answer, or had a temporary fault. A retry may work."""


class NoSuchJob(ClusterError):
    """The cluster has no job for this study."""


class JobExists(ClusterError):
    """Another client created a job with the same name first."""
