"""Most people's first job reads a private bucket."""

import os

import pytest
from distributed import Client

from dask_vmprovider.errors import InstallError
from tests.kit import until


@pytest.mark.slow
def test_forwarded_credentials_read_a_private_bucket_and_are_renewed(start_cloud, launch):
    def read():
        import boto3

        session = boto3.Session()
        body = session.client("s3").get_object(Bucket="private", Key="a.csv")["Body"].read()
        return body, session.get_credentials().access_key

    cloud = start_cloud("ec2")
    cloud.add_bucket("private", {"a.csv": b"1,2"})
    with launch(cloud, n_workers=1) as cluster, Client(cluster) as client:
        assert "Unable to locate credentials" in str(client.submit(read).exception())

    cloud.token_seconds = 20
    with launch(cloud, n_workers=1, forward_credentials=True) as cluster, Client(cluster) as client:
        body, first = client.submit(read, pure=False).result()
        assert body == b"1,2"
        assert first != os.environ["AWS_ACCESS_KEY_ID"]
        until(lambda: client.submit(read, pure=False).result()[1] != first)

        secret = cloud.identities.keys[first].secret.encode()
        files = [path for path in cloud.worker_vms[0].guest.root.rglob("*") if path.is_file()]
        assert not any(secret in path.read_bytes() for path in files)


def test_a_private_image_is_pulled_with_the_vms_identity(start_cloud, launch, tmp_path):
    registry = "111122223333.dkr.ecr.us-east-2.amazonaws.com"
    docker = tmp_path / "docker"
    docker.write_text(
        f"""#!/bin/sh
        case $1 in
            version) ;;
            login) read -r password; echo "$* $password" > {tmp_path}/login ;;
            *) echo "manifest unknown"; exit 1 ;;
        esac"""
    )
    docker.chmod(0o700)
    cloud = start_cloud("ec2")
    cloud.host.env["PATH"] = str(tmp_path)  # and so no real Docker
    cloud.add_instance_profile("puller")

    with pytest.raises(InstallError, match="manifest unknown") as caught:
        launch(cloud, docker_image=f"{registry}/app", iam_instance_profile={"Name": "puller"})
    login = f"login --username AWS --password-stdin {registry} {cloud.registry_password}\n"
    assert (tmp_path / "login").read_text() == login
    assert cloud.registry_password not in str(caught.value)


def test_a_forwarded_google_token_is_the_users(start_cloud, launch, capsys):
    def token():
        from google.auth import compute_engine
        from google.auth.transport.requests import Request

        credentials = compute_engine.Credentials()
        credentials.refresh(Request())
        return credentials.token

    cloud = start_cloud("gce")
    cluster = launch(cloud, n_workers=1, forward_credentials=True, progress="plain")
    with Client(cluster) as client:
        assert client.submit(token).result() in cloud.auth.tokens
    assert "no cloud credentials" not in capsys.readouterr().err
