"""Which files of a study's folder may leave the machine. All keys here are made up."""

import json
import subprocess

import pytest

from schuss.cluster.file_selection import select_files

PRIVATE_KEY = "-----BEGIN {0} KEY-----\n{1}\n-----END {0} KEY-----\n".format(
    "OPENSSH PRIVATE", "bWFkZSB1cA" * 6
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(folder, *words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@b.test", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def test_keys_are_held_back_by_their_name_or_content(tmp_path):
    keys = {
        "id_rsa": "",
        "certs/server.pem": "",
        ".git-credentials": "",
        ".kube/config": "",
        "lib/.pypirc": "",
        "deploy": PRIVATE_KEY,
        "wide.txt": PRIVATE_KEY.encode("utf-16"),
        "binary": b"\x30\x82\x04\xbd\x02\x01\x00\x30\x0d\x06\x09" + bytes(99),
        "project-1234.json": json.dumps({"type": "service_account", "private_key": PRIVATE_KEY}),
        "prod.yaml": "apiVersion: v1\nkind: Config\nusers:\n- name: me\n  user:\n    token: hunter2\n",
        "logins": "https://me:hunter2@git.test\n",
        "aws.ini": f"[default]\naws_secret_access_key = {'a1' * 20}\n",
        "notes.md": "words\n" * 9000 + "use hf_" + "aB3" * 12,
        "wandb_key.txt": "0123456789abcdef\n",
    }
    others = {
        "tokenizer.json": '{"pad_token": "<pad>", "key": "value"}',
        "tokens.txt": "the\nof\n",
        "keys.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\ntoken = os.environ["HF_TOKEN"]\n',
        "links.txt": "https://host.test:8443/lib@main\n",
        "weights.pt": bytes(range(256)),
    }
    write(tmp_path, keys | others)
    assert select_files(tmp_path).files.keys() == others.keys()
    assert select_files(tmp_path, add=keys).files.keys() == {*keys, *others}


def test_a_link_is_followed_only_to_what_would_be_uploaded(tmp_path):
    names = ["outside/data.csv", "outside/.env", "study/storage/a", "study/logs/a", "study/lib/logs"]
    write(tmp_path, dict.fromkeys([*names, "study/.kube/config", "study/.git/config"], "1"))
    write(folder := tmp_path / "study", {".git/info/exclude": "/logs/\n"})
    links = {"data": "../outside", "one": "../outside/data.csv", "old": "storage", "up": "..", "me": "me"}
    links |= {"same": "lib", "cluster": ".kube/config", "remotes": ".git/config", "log": "logs/a"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    selection = select_files(folder, skip=[folder / "storage"])
    assert selection.files == {"lib/logs": 1, "same/logs": 1}
    assert selection.excluded == {
        ".kube": "a dot-file",
        "logs": "ignored by git",
        "up": "a link to one of its parent folders",
        "me": "cannot be read",
        **dict.fromkeys(["data", "one"], "a link that leaves the folder"),
        **dict.fromkeys(["cluster", "remotes", "log"], "a link to what is held back"),
    }
    added = select_files(folder, skip=[folder / "storage"], add=["data/", "./one", "up"])
    assert added.files.keys() - selection.files.keys() == {"data/data.csv", "one"}


def test_adding_a_file_or_a_folder_adds_no_other_secret(tmp_path):
    files = dict.fromkeys(
        [".config/a.toml", ".config/b.toml", ".config/c.json", "data/a.csv", "data/.hidden"], ""
    )
    write(tmp_path, files | {"data/deploy": PRIVATE_KEY, ".gitignore": "data\n*.csv\n"})
    selection = select_files(tmp_path, add=[".config/*.toml", "data", "*/missing"])
    assert selection.files.keys() == {".gitignore", ".config/a.toml", ".config/b.toml", "data/a.csv"}
    assert selection.unmatched == ["*/missing"]


@pytest.mark.parametrize("is_worktree", [False, True])
@pytest.mark.parametrize("global_file", [".config/git/ignore", "my-ignores"])
def test_the_selection_is_the_one_that_git_makes(tmp_path, is_worktree, global_file):
    write(tmp_path / "home", {global_file: "*.global\n"})
    if global_file == "my-ignores":
        write(tmp_path / "home", {".gitconfig": "[core]\nexcludesFile = ~/my-ignores\nignoreCase = true\n"})
    git(tmp_path, "init", "main")
    write(top := tmp_path / "main", {".git/info/exclude": "/study/private/\n*.local\n"})
    if is_worktree:
        git(top, "commit", "--allow-empty", "-m", "start")
        git(top, "worktree", "add", str(top := tmp_path / "other"))
    write(
        top, {".gitignore": "*.ckpt\n!keep.local\nbad\\\n!\n", "study/lib/.gitignore": "!*.global\n/here\n"}
    )
    names = ["a.py", "a.global", "a.local", "keep.local", "private/a", "a.ckpt", "B.CKPT", "lib/a.global"]
    write(top / "study", dict.fromkeys([*names, "lib/here", "here"], ""))
    expected = git(top / "study", "ls-files", "--others", "--exclude-standard").split()
    assert sorted(select_files(top / "study").files) == sorted(expected)
    assert "a.global" not in expected
