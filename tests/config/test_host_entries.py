"""The entries of network.allow."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soba.config.host_entries import parse_destination, parse_entry
from soba.config.loader import load
from soba.core.errors import ConfigError
from soba.policy.hosts import suggested_entry
from support.command import cli, configure, write_json


@pytest.mark.parametrize(
    ("entry", "covered", "others"),
    [
        ("Example.COM.", "example.com:1 EXAMPLE.com.:443", "a.example.com:443 example.com.x:443"),
        ("*.example.com", "a.example.com:80 a.b.example.com:1", "example.com:80 aexample.com:80"),
        ("example.com:8443", "example.com:8443", "example.com:443"),
        ("straße.example", "xn--strae-oqa.example:443", "strasse.example:443"),
        ("192.0.2.7", "0xc0.0.2.7:1 3221225991:1 0300.0.519:1 [::ffff:c000:207]:1", "192.0.2.8:1"),
        ("2001:DB8:0::1", "[2001:db8::1]:443", "[2001:db8::2]:443"),
        ("[2001:db8::1]:443", "[2001:db8::1]:443", "[2001:db8::1]:80"),
        ("localhost:5432", "127.0.0.1:5432 [::1]:5432 0.0.0.0:5432", "localhost:1 127.0.0.2:5432"),
    ],
)
def test_what_an_entry_covers(entry, covered, others):
    candidates = [*covered.split(), *others.split()]
    found = [one for one in candidates if parse_entry(entry).covers(parse_destination(one))]
    assert found == covered.split()


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("https://example.com/simple", "it is a URL"),
        ("10.0.0.0/8", "a range of addresses"),
        ("a.com,b.com", "an entry of its own"),
        ("*", "only for the subdomains"),
        ("a.*.com", "only for the subdomains"),
        ("*.192.0.2.7", "has no subdomains"),
        ("localhost", "needs a port"),
        ("localhost:0", "from 1 to 65535"),
        ("example.com:https", "from 1 to 65535"),
        ("5432", "four decimal numbers"),
        ("010.0.0.1", "four decimal numbers"),
        ("1.2.3.256", "not a valid IPv4"),
        ("fe80::1%eth0", "not a valid IPv6"),
        ("0.0.0.0:80", "names no machine"),
        ("me@example.com", "not a valid name"),
        (".example.com", "not a valid name"),
        pytest.param("a" * 100_000, "too long", id="long"),
    ],
)
def test_a_bad_entry_stops_the_configuration_from_loading(entry, reason):
    path = configure(network={"allow": ["example.com", entry]})
    with pytest.raises(ConfigError) as error:
        load()
    message = str(error.value)
    assert message.startswith(str(path)) and entry[:50] in message and reason in message


def test_a_bad_flag_is_named():
    done = cli("--allow-host", "https://example.com", "doctor")
    assert done.returncode == 2 and "--allow-host" in done.stderr and "URL" in done.stderr


def test_overrides_add_to_the_list_and_a_repository_cannot(workspace):
    configure(network={"allow": ["a.test"], "publish": True})
    for overrides in ({"network.allow": ["b.test"]}, {"network": {"allow": ("b.test",)}}):
        network = load(overrides=overrides).settings.network
        assert (network.allow, network.publish) == (("a.test", "b.test"), True)
    write_json(workspace / ".soba/config.json", {"network": {"allow": ["c.test"]}})
    with pytest.raises(ConfigError, match="not `network`"):
        load()


PIECES = [*"a0Z9.:-_*[]%x/ \n\0ßİ。１", "::", "*.", "ffff:", "127.0.0.1", "localhost", ":80", "0x"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@given(TEXTS)
def test_any_text_is_refused_or_has_one_spelling(text):
    try:
        entry = parse_entry(text)
    except ValueError as error:
        assert "is not a host to allow" in str(error)
    else:
        assert parse_entry(str(entry)) == entry and str(entry).isascii()


@given(TEXTS | st.ip_addresses().map(str), st.sampled_from([80, 443, 8443]))
def test_the_suggested_entry_allows_what_was_refused(text, port):
    try:
        destination = parse_destination(text, port)
    except ValueError:
        return
    assert parse_entry(suggested_entry(destination)).covers(destination)


@given(st.integers(1, 2**32 - 1))
def test_every_spelling_of_an_address_is_that_address(number):
    address = str(ipaddress.IPv4Address(number))
    spellings = (str(number), hex(number), f"0{number:o}", f"[::ffff:{address}]", f"{address}.")
    assert {parse_destination(spelling, 80).host for spelling in spellings} == {address}
