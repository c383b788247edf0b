{#- One XML document for each transaction, on one line. Escaping keeps line breaks in values from ending it. -#}
{%- macro row(tag, values) -%}
  <{{ tag }}>
  {%- for name, value in values | items -%}
    <column name="{{ name }}"{% if value is none %} null="true"{% endif %}>{{ value }}</column>
  {%- endfor -%}
  </{{ tag }}>
{%- endmacro -%}

{%- if op == "begin" -%}
  <transaction source="{{ source }}" xid="{{ xid }}" lsn="{{ lsn }}" time="{{ time }}">
  {%- if context %}<context>{{ context }}</context>{% endif -%}
{%- elif op in ["insert", "update", "delete"] -%}
  <{{ op }} table="{{ schema }}.{{ table }}" position="{{ position }}">
  {%- if key %}{{ row("key", key) }}{% endif -%}
  {%- if old %}{{ row("old", old) }}{% endif -%}
  {%- if new %}{{ row("new", new) }}{% endif -%}
  </{{ op }}>
{%- elif op == "truncate" -%}
  {%- for it in tables %}<truncate table="{{ it.schema }}.{{ it.table }}"/>{% endfor -%}
{%- elif op == "commit" -%}
  </transaction>{{ "\n" | safe }}
{%- elif op == "gap" -%}
  <gap source="{{ source }}" lsn="{{ lsn }}">{{ cause }}</gap>{{ "\n" | safe }}
{%- endif -%}
