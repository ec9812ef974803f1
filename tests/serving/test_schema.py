import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", ["/v2/rerank", "/v1/rerank", "/rerank", "/search"])
def test_generated_requests_get_schema_conformant_responses_without_server_errors(server, path, mode):
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]
    statuses = set()

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check_generated_request(data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
        response = case.call()
        case.validate_response(response, checks=checks)
        statuses.add(response.status_code)

    check_generated_request()

    assert (200 if mode is GenerationMode.POSITIVE else 422) in statuses
