from playwright.sync_api import expect
from serving.examples import KEY, MARKUP

expect.set_options(timeout=120_000)


def submit_query(page, query):
    page.get_by_label("Query").fill(query)
    page.get_by_role("button", name="Search").click()


def test_search_page_requires_key_and_shows_both_lists_with_escaped_markup(keyed_server, pipeline, page):
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(keyed_server.url)
    query = "<b>otters</b> eat"

    page.get_by_label("API key").fill("wrong")
    submit_query(page, query)
    expect(page.get_by_role("status")).to_contain_text("The key is missing or wrong")

    page.get_by_label("API key").fill(KEY)
    submit_query(page, query)
    first_stage = list(pipeline.retriever.search({"q": query}, 10).to_dict()["q"])
    reranked = [result.id for result in pipeline.search(query)]
    assert first_stage != reranked
    expect(page.locator("#first-stage .id")).to_have_text(first_stage)
    expect(page.locator("#reranked .id")).to_have_text(reranked)
    markup_item = page.locator("#reranked li", has_text="<i>id</i>")
    assert markup_item.locator(".title, .text").all_text_contents() == ["<u>Otters</u>", MARKUP]
    assert page.locator("li img, li script, li i, li u").count() == 0
    probability = next(result.probability for result in pipeline.search(query) if result.id == "<i>id</i>")
    expect(markup_item.locator(".score")).to_have_text(f"probability {probability:.3f}")
    markup_item.hover()
    expect(page.locator("li.highlighted .id")).to_have_text(["<i>id</i>"] * 2)

    submit_query(page, "xyzzy")
    expect(page.get_by_role("status")).to_contain_text("returned no results")
    expect(page.locator("#lists")).to_be_hidden()

    page.goto(f"{keyed_server.url}/docs")
    expect(page.get_by_role("row", name="POST /v2/rerank")).to_contain_text("V2Request")
    expect(page.get_by_role("row", name="max_tokens_per_doc")).to_contain_text("integer or null")
    assert not errors
    assert {url.removeprefix(keyed_server.url) for url in requested} == {"/", "/search", "/docs"}
