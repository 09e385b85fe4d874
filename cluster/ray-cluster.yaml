# A Ray cluster on machines that you reach by SSH. Fill in the addresses, the user and the key, then from the checkout:
#
#   pip wheel --no-deps --wheel-dir dist .
#   (umask 077; mkdir -p ~/.ray; test -f ~/.ray/auth_token || openssl rand -hex 32 > ~/.ray/auth_token)
#   ray up cluster/ray-cluster.yaml
#   ray dashboard cluster/ray-cluster.yaml      # Forwards the dashboard to http://localhost:8265
#
# `ray up` restarts Ray on these machines, and so ends any other Ray that runs there as this user.
cluster_name: raybp

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_WORKER_ADDRESS, SECOND_WORKER_ADDRESS]

auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/KEY

min_workers: 2
max_workers: 2

file_mounts:
  ~/raybp-wheel: dist
  ~/.ray/auth_token: ~/.ray/auth_token

# Every node needs the same Python, 3.11 or later.
setup_commands:
  - chmod 600 ~/.ray/auth_token
  - python3 -m venv ~/raybp-venv
  - ~/raybp-venv/bin/pip install --quiet ~/raybp-wheel/raybp-*.whl
  # pip would keep an older wheel that has the same version number.
  - ~/raybp-venv/bin/pip install --quiet --force-reinstall --no-deps ~/raybp-wheel/raybp-*.whl
  - grep -q raybp-venv ~/.bashrc || echo 'export PATH=~/raybp-venv/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
