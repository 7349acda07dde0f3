"""Finds the credentials, the region and the endpoint for S3 as AWS's own tools do, through botocore."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from schuss.orchestrator.environment import variables

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
_DEFAULT_REGION = "us-east-1"
_ENVIRONMENT_LOCK = threading.RLock()


class CredentialsUnavailable(OSError):
    """Raised when the service that gives out credentials has failed, and may work at the next try."""


@contextmanager
def with_variables(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables for a `with` block, one thread at a time."""
    with _ENVIRONMENT_LOCK, variables(values):
        yield


class AwsLogin:
    """Gives the settings for requests to one S3 bucket.

    When pickled, it takes the driver's variables and its fixed keys to a worker. Credentials that
    expire do not travel: the worker gets its own from the same profile, or else from its machine's role.

    Args:
        bucket: The bucket's name.
        environment: The driver's `AWS_` variables.
    """

    def __init__(self, bucket: str, environment: dict[str, str]) -> None:
        self._bucket, self._environment = bucket, environment
        # Ray's workers may have another home folder than the user's.
        files = {name: os.path.expanduser(environment.get(name, path)) for name, path in _FILES.items()}  # noqa: PTH111
        self._files = {
            name: str(Path(path).absolute()) for name, path in files.items() if Path(path).is_file()
        }
        self._home = os.path.expanduser("~")  # noqa: PTH111
        self._place: dict[str, str] = {}  # the region and the endpoint
        self._keys: dict[str, str] | None = None
        self._expiring: Any = None  # botocore's credentials, if they must be renewed

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_session"}
        return state | ({"_keys": None, "_expiring": None} if self._expiring else {})

    def config(self) -> dict[str, str]:
        """Return obstore's settings, with credentials that are valid now, or raise OSError."""
        if not find_spec("botocore"):  # a helper pod's image may have only obstore, which reads the variables
            return {}
        if self._keys is not None and not (self._expiring and self._expiring.refresh_needed()):
            return self._place | self._keys
        from botocore import exceptions

        try:
            with with_variables(self._variables()):
                keys = self._fetch_keys()
                self._place = self._place or self._locate(self._configured_region())
        except (
            exceptions.HTTPClientError,
            exceptions.ConnectionError,
            exceptions.MetadataRetrievalError,
        ) as error:
            raise CredentialsUnavailable(0, f"no AWS credentials could be fetched: {error}") from None
        except (exceptions.BotoCoreError, exceptions.ClientError, RuntimeError, ValueError) as error:
            # What worked before may work again, such as after a new `aws sso login`.
            raise (CredentialsUnavailable if self._place else OSError)(0, str(error)) from None
        self._keys = keys
        return self._place | keys

    def find_region(self) -> bool:
        """Ask S3 where the bucket is, and return whether that is another region than the one in use."""
        if not self._place:
            return False
        from botocore.exceptions import BotoCoreError, ClientError

        with suppress(BotoCoreError):
            with with_variables(self._variables()):
                client = self._client(self._place["region"], self._place.get("endpoint"))
            try:
                response = client.head_bucket(Bucket=self._bucket)
            except ClientError as error:  # a refusal names the region too
                response = error.response
            region = response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
            if region and region != self._place["region"]:
                with with_variables(self._variables()):
                    self._place = self._locate(region)
                return True
        return False

    def _variables(self) -> dict[str, str]:
        if all(Path(path).is_file() for path in self._files.values()):
            return self._environment | self._files | ({"HOME": self._home} if self._files else {})
        return {name: value for name, value in self._environment.items() if name not in _PROFILE_VARIABLES}

    @cached_property
    def _session(self) -> Any:
        import botocore.session

        return botocore.session.Session()

    def _fetch_keys(self) -> dict[str, str]:
        from botocore.credentials import RefreshableCredentials

        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in (
            "1",
            "true",
        ):  # obstore's, for a public bucket
            return {}
        if (credentials := self._session.get_credentials()) is None:
            raise (CredentialsUnavailable if self._place else OSError)(
                0,
                "no AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or give this machine a role",
            )
        frozen = credentials.get_frozen_credentials()
        keys = {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key}
        keys |= {"token": frozen.token} if frozen.token else {}
        self._expiring = credentials if isinstance(credentials, RefreshableCredentials) else None
        return keys

    def _configured_region(self) -> str:
        # AWS's command line puts AWS_REGION first, and botocore does not read it.
        return os.environ.get("AWS_REGION") or self._session.get_config_variable("region") or _DEFAULT_REGION

    def _locate(self, region: str) -> dict[str, str]:
        own = None if os.environ.get("AWS_ENDPOINT_URL") else os.environ.get("AWS_ENDPOINT")  # obstore's name
        endpoint = self._client(region, own or None).meta.endpoint_url
        # obstore builds the usual address itself, in the style that its own variables ask for.
        is_usual = endpoint in ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com")
        return {"region": region} | ({} if is_usual else {"endpoint": endpoint})

    def _client(self, region: str, endpoint: str | None) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        config = Config(
            signature_version=UNSIGNED, connect_timeout=5, read_timeout=15, retries={"max_attempts": 1}
        )
        return self._session.create_client("s3", region, endpoint_url=endpoint, config=config)
