"""TLS, tokens and tenants, as clients meet them. All of it stays on loopback."""

import json
import signal
import socket
import ssl
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from operating import BIN, Running, cli, eventually, running, tool
from support import LAYER, assert_close, make_inputs, reference

import recurd

ALPHA, BETA = "alpha-secret-" * 2, "beta-secret-" * 2
KEYS = {"rsa": ["rsa:2048"], "ec": ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"]}


def certify(stem: Path, names: str = "IP:127.0.0.1,DNS:localhost", key: str = "ec") -> Path:
    """Writes STEM.key and a self-signed STEM.pem, and returns the latter."""
    command = [
        tool("openssl"),
        "req",
        "-x509",
        "-nodes",
        "-subj",
        "/CN=test",
        "-newkey",
        *KEYS[key],
    ]
    command += [
        "-addext",
        f"subjectAltName={names}",
        "-keyout",
        f"{stem}.key",
        "-out",
        f"{stem}.pem",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return Path(f"{stem}.pem")


@pytest.fixture
def tokens(tmp_path: Path) -> Path:
    (tmp_path / "tokens").write_text(f"alpha = {ALPHA}\nbeta = {BETA}\n")
    return tmp_path / "tokens"


@pytest.fixture
def ca(tmp_path: Path) -> Path:
    return certify(tmp_path / "own", key="rsa")


@pytest.fixture
def secure(ca: Path, tokens: Path) -> Iterator[Running]:
    files = ["--tls-cert", ca, "--tls-key", ca.with_suffix(".key"), "--token-file", tokens]
    with running("--listen=tls://127.0.0.1:0", "--slow-request=1ms", *files) as daemon:
        yield daemon
        assert "secret" not in daemon.log() + daemon.get("/metrics")[1]


def test_many_callers_shake_hands_and_advance_at_once(secure: Running, ca: Path) -> None:
    def visit(number: int) -> None:
        inputs = make_inputs(2000 if number < 2 else 3, seed=number)
        with recurd.connect(secure.url, token=ALPHA, tls_ca=ca) as client:
            sequence = client.define("m", [LAYER]).open(str(number))
            assert_close(sequence.advance(0, **inputs), reference(inputs)[0])

    with ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(visit, range(64)))) == 64


def test_a_certificate_that_is_not_trusted_or_not_the_hosts_is_refused(
    secure: Running, ca: Path, tmp_path: Path
) -> None:
    with pytest.raises(recurd.UnavailableError, match="certificate must be"):
        recurd.connect(secure.url, token=ALPHA, tls_ca=certify(tmp_path / "other"))
    with pytest.raises(recurd.UnavailableError):
        recurd.connect(secure.url.replace("tls+tcp", "tcp"), token=ALPHA)
    with pytest.raises(recurd.DeniedError, match="not one of"):
        recurd.connect(secure.url, token="wrong-secret-" * 2, tls_ca=ca)
    open_client = recurd.connect(secure.url, token=ALPHA, tls_ca=ca)

    certify(ca.with_suffix(""), "DNS:elsewhere.invalid")
    secure.process.send_signal(signal.SIGHUP)
    eventually(lambda: "own.pem again" in secure.log(), "reload")
    with pytest.raises(recurd.UnavailableError, match="certificate must be"):
        recurd.connect(secure.url, token=ALPHA, tls_ca=ca)
    open_client.ping()


def test_another_tls_library_gets_version_1_3(secure: Running, ca: Path) -> None:
    address = ("127.0.0.1", int(secure.url.rsplit(":", 1)[1]))
    context = ssl.create_default_context(cafile=ca)
    with (
        socket.create_connection(address),  # one that says nothing holds up nobody
        context.wrap_socket(socket.create_connection(address), server_hostname="localhost") as tls,
    ):
        assert (tls.version(), tls.recv(8)) == ("TLSv1.3", b"\0SP\0\0\x31\0\0")


def test_the_programs_take_credentials_from_flags_and_variables(
    secure: Running, ca: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    own = tmp_path / "token"
    own.write_text(f"# from the vault\r\n{BETA}\r\n", encoding="utf-8-sig")
    assert secure.json("ping", "--tls-ca", ca, "--token-file", own)["status"] == "ok"
    doctor = cli("--url", secure.url, "--tls-ca", ca, "--json", "doctor")
    assert doctor.returncode == 1
    assert "RECURD_TOKEN" in json.loads(doctor.stdout)[0]["remedy"]

    monkeypatch.setenv("RECURD_TLS_CA", str(ca))
    monkeypatch.setenv("RECURD_TOKEN", ALPHA)
    load = [str(BIN / "recurd-bench"), "load", "--url", secure.url, "--seconds=0.2", "--verify"]
    subprocess.run([*load, "--heads=1/1", "--layers=1"], check=True, capture_output=True)
    assert recurd.connect(secure.url).metrics()["recurd_tokens_total"] > 0


@pytest.mark.parametrize(
    ("cert", "key", "cause"),
    [
        ("absent.pem", "own.key", "absent.pem: No such file"),
        ("own.key", "own.key", "own.key does not hold a usable certificate"),
        ("own.pem", "other.key", "other.key does not hold the certificate's key"),
    ],
)
def test_a_wrong_certificate_file_is_named(ca: Path, cert: str, key: str, cause: str) -> None:
    certify(ca.parent / "other")
    with pytest.raises(recurd.UnavailableError, match=cause):
        recurd.serve(listen="tls://127.0.0.1:0", tls_cert=ca.parent / cert, tls_key=ca.parent / key)


def test_a_tenant_sees_only_its_own(tokens: Path, tmp_path: Path) -> None:
    options = ("--token-file", tokens, "--state-dir", tmp_path / "state")
    prompt = list(range(5))
    with running(*options) as daemon:
        alpha, beta = (recurd.connect(daemon.url, token=token) for token in (ALPHA, BETA))
        sequence = alpha.define("m", [LAYER]).open("chat")
        sequence.advance(0, **make_inputs(5))
        sequence.save(tokens=prompt)
        with pytest.raises(recurd.NotFoundError):
            beta.model("m")
        model = beta.define("m", [LAYER])
        assert beta.sequences() == []
        assert (sequence.model.match([*prompt, 9]), model.match([*prompt, 9])) == (5, 0)
        for attempt in (
            lambda: model.open("chat", mode="existing"),
            lambda: beta.delete("chat"),
            lambda: beta.prefetch(["chat"], wait=True),
        ):
            with pytest.raises(recurd.NotFoundError):
                attempt()
        assert model.open("chat").position == 0

    with running(*options) as daemon:
        listed = (recurd.connect(daemon.url, token=token).sequences() for token in (ALPHA, BETA))
        assert [[(each.id, each.position) for each in own] for own in listed] == [
            [("chat", 5)],
            [("chat", 0)],
        ]


def test_a_private_daemon_leaves_the_hosts_settings_alone(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("RECURD_STATE_DIR", str(tmp_path / "the hosts"))
    monkeypatch.setenv("RECURD_MAX_SEQUENCES", "7")
    with recurd.serve(device="cpu", device_memory="64M") as client:
        assert client.info().max_sequences == 7
    assert list(tmp_path.iterdir()) == []
